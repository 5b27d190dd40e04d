"""Times a sensor's ticks over a bucket of pictures and captions, and makes sure that a changed caption is noticed.

    .venv/bin/python benchmarks/sensor_ticks.py [OBJECTS]

The bucket is made up by a server on loopback, which answers only listings, each page after the delay of a distant one.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from bisect import bisect_right
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import dagster as dg

import shardwright as sw
from shardwright.pipelines import recipe_definitions

PAGE_KEYS, PAGE_SECONDS = 1000, 0.1


def bucket_server(objects, edits):
    """`edits` counts the changes to one caption in the middle."""
    keys = [f"raw/{n // 2000:04d}/{n // 2:07d}.{'txt' if n % 2 else 'jpg'}" for n in range(objects)]

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            query = dict(parse_qsl(urlsplit(self.path).query))
            if "list-type" not in query:
                return self.reply(404, "<Error><Code>NoSuchKey</Code></Error>")
            time.sleep(PAGE_SECONDS)
            prefix = query.get("prefix", "")
            start = bisect_right(keys, query.get("continuation-token") or query.get("start-after") or prefix)
            most = min(int(query.get("max-keys", PAGE_KEYS)), PAGE_KEYS)
            page = [key for key in keys[start : start + most] if key.startswith(prefix)]
            more = len(page) == most and start + most < objects
            contents = "".join(
                f"<Contents><Key>{key}</Key><LastModified>2025-01-01T00:00:00.000Z</LastModified><Size>9</Size>"
                f'<ETag>"{edits.value if key == keys[objects // 2 | 1] else 0:032x}"</ETag></Contents>'
                for key in page
            )
            token = f"<NextContinuationToken>{page[-1]}</NextContinuationToken>" if more else ""
            truncated = f"<IsTruncated>{str(more).lower()}</IsTruncated>"
            return self.reply(200, f"<ListBucketResult>{truncated}{token}{contents}</ListBucketResult>")

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Bucket)


def whole_listing(defs, instance, cursor):
    """Ticks until the sensor decides. Returns the last tick's result, and the seconds of each."""
    seconds = []
    while True:
        started = time.monotonic()
        with dg.build_sensor_context(instance, cursor, resources=defs.resources) as context:
            tick = defs.resolve_sensor_def("pictures_sensor").evaluate_tick(context)
        seconds.append(time.monotonic() - started)
        if not (tick.skip_message or "").startswith("still listing"):
            return tick, seconds
        cursor = tick.cursor


def main(objects):
    edits = multiprocessing.Value("i", 0, lock=False)
    server = bucket_server(objects, edits)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}",
        AWS_ACCESS_KEY_ID="none",
        AWS_SECRET_ACCESS_KEY="none",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    print("| Listing | Ticks | Longest tick | All ticks | Their CPU time |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as out, dg.DagsterInstance.ephemeral() as instance:
        recipe = sw.Recipe(name="pictures", inputs="s3://bucket/raw/**/*.jpg", output={"path": out})
        defs, cursor, run_keys = recipe_definitions(recipe, quiet_seconds=0), None, set()
        for edits.value, what in enumerate([f"{objects:,} objects", "After one caption has changed"]):
            started = time.process_time()
            tick, seconds = whole_listing(defs, instance, cursor)
            cursor, cpu = tick.cursor, time.process_time() - started
            run_keys.add(tick.run_requests[0].run_key)
            print(
                f"| {what} | {len(seconds)} | {max(seconds):.1f} s | {sum(seconds):.0f} s | {cpu:.0f} s |", flush=True
            )
        assert len(run_keys) == 2, "the change went unnoticed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("objects", type=int, nargs="?", default=500_000)
    main(parser.parse_args().objects)

"""Whole builds with inputs, cache and output on S3, under faults, and by many processes at once."""

import json
import logging
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest

import shardwright as sw
from support.building import quick_build, shardwright, tree, write_jsonl, write_recipe
from support.clusters import wait_until
from support.proxy import ALWAYS, FAULTS
from support.s3 import ACCESS_KEY, SECRET_KEY, download, free_ports, s3_server, upload
from support.tracing import said

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_pauses")]

SHUFFLED = {"shuffle": True, "chunk": {"rows": 20}}


def add_input(folder, number, bucket=None, rows=30):
    write_jsonl(folder / f"raw/{number}.jsonl", ({"n": number * rows + row} for row in range(rows)))
    if bucket:
        upload(folder / "raw", f"{bucket}/raw")


def build_on(bucket, folder, mode="versions", path="out", **keys):
    return quick_build(folder, inputs=f"{bucket}/raw", output={"path": f"{bucket}/{path}", "mode": mode}, **keys)


@pytest.mark.parametrize("mode", ["versions", "replace", "append"])
def test_builds_and_rebuilds_equal_local_ones(tmp_path, bucket, mode):
    keys = SHUFFLED | {"splits": {"val": {"fraction": 0.2}, "train": "rest"}}
    for number in range(2):
        add_input(tmp_path, number, bucket)
        local, remote = quick_build(tmp_path, output={"mode": mode}, **keys), build_on(bucket, tmp_path, mode, **keys)
        assert download(remote.path) == tree(local.path)
        assert vars(remote) | {"path": ""} == vars(local) | {"path": ""}
    again = build_on(bucket, tmp_path, mode, **keys)
    assert (again.digest, again.pieces_built, again.chunks_built) == (remote.digest, 0, 0)


def test_origins_are_added_to_earlier_appends_and_traced_on_the_store(tmp_path, bucket):
    keys = SHUFFLED | {"inputs": f"{bucket}/raw", "on_bad_record": "skip"}
    for number in range(3):
        add_input(tmp_path, number, bucket)
        (tmp_path / "raw/bad.jsonl").write_text('{"n": -1}\n{\n')
        built = quick_build(tmp_path, **keys, output={"path": f"{bucket}/out", "mode": "append", "origins": number > 1})
    rows = sw.open(built)
    for number in range(0, len(rows), 10):
        (origin,), value = rows.origin(number), rows[number]["n"]
        wanted = ("bad.jsonl", 1) if value < 0 else (f"{value // 30}.jsonl", value % 30 + 1)
        assert (origin["file"], origin["row"]) == wanted
    assert '{"n": -1}' in said("trace", built.path, "--file", "bad.jsonl", "--record", 1)
    assert "rejected by read" in said("trace", built.path, "--file", "bad.jsonl", "--record", 2)


def test_reused_chunks_are_copied_on_the_server(tmp_path, bucket, proxy):
    add_input(tmp_path, 0, bucket, rows=60)
    build_on(bucket, tmp_path, chunk={"rows": 20})
    add_input(tmp_path, 1, bucket, rows=20)
    proxy.reset()
    result = build_on(bucket, tmp_path, chunk={"rows": 20})
    assert (result.chunks_built, result.chunks_reused) == (1, 3)
    chunks = {entry["sha256"] for entry in json.loads(download(result.path)["manifest.json"])["chunks"]}
    uploads = [each.key for each in proxy.requests if each.action == "put"]
    assert len([key for key in uploads if key.endswith((".parquet", *chunks))]) == 1
    assert len([each for each in proxy.requests if each.action == "copy" and each.key.endswith(".parquet")]) >= 3


def test_datasets_reads_the_result_and_sees_a_rebuild(tmp_path, bucket):
    import datasets

    options = {"endpoint_url": s3_server().endpoint, "use_listings_cache": False}
    for number in range(2):
        add_input(tmp_path, number, bucket)
        output = {"path": f"{bucket}/out", "format": "hf"}
        result = quick_build(tmp_path, inputs=f"{bucket}/raw", output=output, chunk={"rows": 20})
        loaded = datasets.load_from_disk(result.path, storage_options=options)
        assert list(loaded["n"]) == list(range(30 * (number + 1)))


def test_no_credential_is_logged_or_published(tmp_path, bucket, caplog, capfd):
    caplog.set_level(logging.INFO)
    add_input(tmp_path, 0, bucket)
    place = {"Bucket": bucket.removeprefix("s3://"), "Key": "raw/0.jsonl"}
    signed = s3_server().client.generate_presigned_url("get_object", place)
    result = quick_build(tmp_path, inputs=[f"{bucket}/raw", signed], output={"path": f"{bucket}/out"})
    assert result.rows == 60
    shown = caplog.text + "".join(capfd.readouterr()) + repr(result) + repr(download(result.path))
    assert not [secret for secret in (ACCESS_KEY, SECRET_KEY, signed.rpartition("=")[2]) if secret in shown]
    assert SECRET_KEY not in repr(download(f"{bucket}/out"))


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_change_no_byte(tmp_path, bucket, proxy, fault):
    add_input(tmp_path, 0, bucket)
    add_input(tmp_path, 1, bucket)
    proxy.fail(fault, times=ALWAYS, every=4)
    assert download(build_on(bucket, tmp_path, **SHUFFLED).path) == tree(quick_build(tmp_path, **SHUFFLED).path)
    assert proxy.faults()[fault] > 10


@pytest.mark.parametrize("key", ["00001.parquet", "manifest.json"])
def test_a_lasting_fault_exits_1_and_publishes_nothing(tmp_path, bucket, proxy, key):
    add_input(tmp_path, 0, bucket)
    first = build_on(bucket, tmp_path, **SHUFFLED)
    before = download(first.path)
    add_input(tmp_path, 1, bucket)
    proxy.fail("busy", "put", "copy", key=key, times=ALWAYS)
    places = {"inputs": f"{bucket}/raw", "output": {"path": f"{bucket}/out"}}
    recipe = write_recipe(tmp_path, **places, **SHUFFLED, run={"workers": 1})
    failed = shardwright("build", recipe, status=1, env=os.environ | {"AWS_MAX_ATTEMPTS": "3"})
    assert "Traceback" not in failed.stderr
    assert f"{key}: {proxy.endpoint} answered SlowDown" in failed.stderr.splitlines()[-1]
    assert len([name for name in download(f"{bucket}/out/versions") if name.endswith("manifest.json")]) == 1
    assert len(sw.open(f"{bucket}/out")) == 30
    assert download(first.path) == before

    proxy.reset()
    assert build_on(bucket, tmp_path, **SHUFFLED).rows == len(sw.open(f"{bucket}/out")) == 60


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({}, "the bucket 'no-such-bucket' does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, "refused the credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "cannot connect to"),
    ],
)
def test_wrong_settings_give_one_line(tmp_path, bucket, setting, message):
    add_input(tmp_path, 0)
    recipe = write_recipe(tmp_path, output={"path": f"{bucket if setting else 's3://no-such-bucket'}/out"})
    settings = {name: value.format(port=free_ports(1)[0]) for name, value in setting.items()}
    [line] = shardwright("build", recipe, status=1, env=os.environ | settings).stderr.splitlines()
    assert message in line


def test_a_shuffles_requests_do_not_grow_with_records(tmp_path, bucket, proxy):
    requests = []
    for rows in (20, 2000):
        for number in range(3):
            add_input(tmp_path, number, bucket, rows)
        proxy.reset()
        assert build_on(bucket, tmp_path, path=str(rows), shuffle=True, chunk={"count": 4}).rows == 3 * rows
        # Leases are renewed by the clock.
        requests.append(len([each for each in proxy.requests if not {"leases", "running"} & {*each.key.split("/")}]))
    assert requests[1] <= 1.2 * requests[0] < 300


RANK = """
import json, os, sys, time
from concurrent.futures import ThreadPoolExecutor
import shardwright as sw

def note(record):
    with open("calls", "a") as calls:
        calls.write(f"{os.getpid()}\\n")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return record

steps = [{"map": {"function": note}}]
run = {"executor": ThreadPoolExecutor(1)}
recipe = sw.Recipe(name="ranks", inputs="raw", steps=steps, chunk={"rows": 20}, output={"path": sys.argv[1]}, run=run)
print(json.dumps(vars(sw.build(recipe))))
"""


@pytest.mark.parametrize("place", ["disk", "s3"])
@pytest.mark.parametrize("kill", [False, True], ids=["all live", "the working one dies"])
def test_of_eight_processes_one_works_and_all_get_its_result(tmp_path, request, place, kill):
    add_input(tmp_path, 0, rows=50)
    output = f"{request.getfixturevalue('bucket')}/out" if place == "s3" else "out"
    (tmp_path / "rank.py").write_text(RANK)
    with ExitStack() as stack:
        ranks = {}
        for _ in range(8):
            log = stack.enter_context(open(tmp_path / f"{uuid.uuid4()}.log", "w"))
            rank = subprocess.Popen(
                [sys.executable, "rank.py", output], cwd=tmp_path, stdout=subprocess.PIPE, stderr=log
            )
            ranks[rank.pid] = stack.enter_context(rank)
            stack.callback(rank.kill)

        def seven_wait():
            logs = [log.read_text() for log in tmp_path.glob("*.log")]
            assert all(rank.poll() is None for rank in ranks.values()), logs
            return sum("waiting for it" in log for log in logs) == 7

        wait_until(seven_wait, 300)
        [worker] = wait_until(lambda: (tmp_path / "calls").exists() and (tmp_path / "calls").read_text().split())
        if kill:
            (killed := ranks.pop(int(worker))).kill()
            killed.wait()
        (tmp_path / "go").touch()
        results = [json.loads(rank.communicate(timeout=300)[0]) for rank in ranks.values()]
    assert len({(result["path"], result["digest"], result["rows"]) for result in results}) == 1
    assert sorted(result["chunks_built"] for result in results) == [0] * (len(ranks) - 1) + [3]
    calls = (tmp_path / "calls").read_text().split()[kill:]
    assert (len(calls), len(set(calls))) == (50, 1)

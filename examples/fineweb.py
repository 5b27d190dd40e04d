"""From a web crawl to shuffled token shards, by the stages of FineWeb.

    python examples/fineweb.py [--pages N] [--min-words N] [--tokenizer NAME]

It makes up a small crawl in `crawl/`, unless that folder exists: put Common Crawl's WARC files there to use those.
It needs the extras `crawl` and `language`. Run it again with another `--min-words`, and no page is extracted again.
"""

import argparse
import gzip
import json
import random
import uuid
from pathlib import Path

import shardwright as sw

QUESTION = "If a ferry carries twelve carts on each crossing, how many crossings does it need to carry ninety carts?"
GERMAN = "Der Fluss entspringt in den Bergen und fließt dann langsam durch viele kleine Dörfer zum Meer."
PARTS_OF_A_SENTENCE = [
    "Last winter,|In the morning,|Years ago,|After the storm,|On market day,|Before dawn,|That summer,|Once again,",
    "a young|an old|the tired|our cheerful|one careful|another|their patient|the famous|a quiet|that clever",
    "farmer|baker|sailor|teacher|doctor|painter|miller|weaver|driver|student|gardener|merchant",
    "carried|bought|found|repaired|painted|counted|borrowed|cleaned|sold|measured|collected|delivered",
    "several|some|twelve|many|two|all of the|most of the|a few|forty|half of the",
    "baskets|lanterns|ladders|blankets|barrels|letters|wheels|kettles|benches|ropes|mirrors|boxes",
    "and walked to|and returned to|with friends from|on the way to|with help from|and waited near|to be sent to",
    "the harbour.|the village.|a distant town.|the station.|the old bridge.|his school.|her workshop.|the island.",
]


def article(seed: int) -> list[str]:
    chance = random.Random(seed)
    sentences = [" ".join(chance.choice(part.split("|")) for part in PARTS_OF_A_SENTENCE) for _ in range(12)]
    return [" ".join(sentences[start : start + 3]) for start in range(0, 12, 3)]


def page(number: int) -> tuple[str, bytes]:
    """A URL and its HTML. Of every 20 pages, eight have something for a stage to find."""
    text = article(number)
    paragraphs = {
        1: [*text, f"Please send your own stories to editor{number}@example.net."],
        3: [*article(number - 1), "Copied with thanks."],
        5: [GERMAN] * 4,
        7: text[:1],
        9: [*text, QUESTION],
        11: [],
    }.get(number % 20, text)
    url = f"https://example.com/{number - 1 if number % 20 == 13 else number}"
    body = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    html = f"<html><body><nav><a href='/'>Home</a></nav><article>{body}</article><footer>© 2026</footer></body></html>"
    return url, html.encode("cp1252" if number % 20 == 15 else "utf-8")


def write_crawl(folder: Path, pages: int, files: int = 4) -> None:
    """WARC files as Common Crawl has them, with each record in a gzip member of its own."""
    folder.mkdir()
    for number in range(pages):
        url, html = page(number)
        response = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + html
        head = (
            f"WARC/1.1\r\nWARC-Type: response\r\nWARC-Record-ID: <{uuid.UUID(int=number).urn}>\r\n"
            f"WARC-Date: 2026-01-01T00:00:00Z\r\nWARC-Target-URI: {url}\r\n"
            f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(response)}\r\n\r\n"
        )
        with open(folder / f"{number * files // pages:05}.warc.gz", "ab") as stream:
            stream.write(gzip.compress(head.encode() + response + b"\r\n\r\n", mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--pages", type=int, default=2000)
    parser.add_argument("--min-words", type=int, default=50)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    if not Path("crawl").exists():
        write_crawl(Path("crawl"), arguments.pages)
    if not Path("evals.jsonl").exists():
        Path("evals.jsonl").write_text(json.dumps({"question": QUESTION}) + "\n")

    recipe = sw.Recipe(
        inputs={"name": "web", "path": "crawl"},
        on_bad_record="skip",
        steps=[
            {"extract_text": {"extractor": "trafilatura"}},
            {"language": {"keep": ["en"]}},
            {"quality": {"gopher": {"min_words": arguments.min_words}, "c4": {"terminal_punctuation": False}}},
            {"decontaminate": {"against": "evals.jsonl", "fields": ["question"]}},
            {"mask_pii": {}},
            {"tokenize": {"tokenizer": arguments.tokenizer, "eos": "<|endoftext|>"}},
        ],
        dedup=[{"field": "url"}, {"field": "text", "near": True}],
        shuffle=True,
        output={"path": "shards/fineweb", "format": "megatron", "origins": True},
    )
    result = sw.build(recipe)

    for count in json.loads(Path(result.path, "manifest.json").read_text())["counts"]:
        print(f"{count['step']}: {count['rows_in']} -> {count['rows_out']}", count.get("figures") or "")
    (origin,) = sw.open(result).origin(0)
    print(f"The first document is row {origin['row']} of {origin['file']}")


if __name__ == "__main__":
    main()

"""Each job beside its peer. Every function yields rows of the table, after checking that the records agree."""

import io
import os
import sys
import tarfile
import time
from collections import Counter
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import xxhash
from inputs import GPT2, SMOLLM2, tokenizer_file
from measuring import Side, alternate, floor, ours, program, read_all

import shardwright as sw
from shardwright.core.storage import locate

TOOLS = Path(__file__).parents[1] / ".tools"
END_OF_TEXT = 50256
FLOOR, FLOOR_WITH_COPY = "its floor", "its floor, keeping a copy"


def token_keys(corpus, tokenizer=GPT2, **more):
    steps = [{"tokenize": tokenizer | {"bos": "<|endoftext|>"}}]
    return {"inputs": str(corpus), "steps": steps, "chunk": {"tokens": "100M"}, "output": {"format": "npy"}} | more


def row(job, against, mine, theirs):
    return {"job": job, "against": against, "ours": mine, "theirs": theirs}


def floors_of(inputs, name, *arguments):
    """A job's floor, and the same with a copy kept."""
    once, twice = (floor(name, inputs.work / out, *arguments, keeps_a_copy=out == "copy") for out in ("floor", "copy"))
    return {FLOOR: once, FLOOR_WITH_COPY: twice}


def require_copy(sides):
    if side := sides.get(FLOOR_WITH_COPY):
        kept = set(side.out.glob("*.kept"))
        written = set(side.out.iterdir()) - kept
        require_equal(FLOOR_WITH_COPY, [sorted(path.stat().st_size for path in paths) for paths in (kept, written)])


def arrow_rows(out):
    """What a floor wrote as Arrow streams."""
    for path in sorted(out.glob("*.arrow")):
        for batch in pa.ipc.open_stream(pa.memory_map(str(path))):
            yield from batch.to_pylist()


def require_equal(what, digests):
    if any(each != digests[0] for each in digests):
        raise SystemExit(f"{what}: the two sides gave different records")


def shards_of(out):
    return sorted((out / "latest" if (out / "latest").exists() else out).glob("*.npy"))


def stream_digest(out):
    digest = xxhash.xxh3_128()
    for path in shards_of(out) or sorted(out.glob("*.bin")):
        digest.update(np.load(path) if path.suffix == ".npy" else path.read_bytes())
    return digest.hexdigest()


def documents_of(tokens):
    """The documents between marks, in any order."""
    edges = np.flatnonzero(tokens == END_OF_TEXT)
    runs = (tokens[start + 1 : stop] for start, stop in zip([-1, *edges], [*edges, len(tokens)], strict=True))
    return Counter(xxhash.xxh3_64_intdigest(run) for run in runs if len(run))


def joined(out):
    return np.concatenate([np.load(path) for path in shards_of(out)])


def bare_io_seconds(source, out, work):
    """Reading the input, and writing and syncing as many bytes as the output has."""
    size = sum(stat.size for name, stat in locate(out).walk(lambda name: name in (".work", "latest")).items())
    block, started = bytearray(1 << 20), time.perf_counter()
    read_all(source)
    with open(work / "bare-io", "wb") as stream:
        stream.writelines(block for _ in range(size >> 20))
        stream.flush()
        os.fsync(stream.fileno())
    seconds = time.perf_counter() - started
    (work / "bare-io").unlink()
    return seconds


def _tokens(inputs, runs, times, label):
    corpus, work, gpt2 = inputs.repeated(times), inputs.work, tokenizer_file(GPT2)
    old_line = {"PYTHONPATH": str(TOOLS / "transformers")}
    sides = {
        "ours": ours(work / "ours", **token_keys(corpus)),
        "pool": Side(program("tokens_pool", corpus, work / "pool", inputs.tiktoken_encoding()), work / "pool"),
        "shuffled": ours(work / "shuffled", **token_keys(corpus, shuffle=True)),
        "tokenizers": Side(program("tokens_bare", corpus, work / "bare", gpt2, "tokenizers"), work / "bare"),
        "gigatoken": Side(program("tokens_bare", corpus, work / "giga", gpt2, "gigatoken"), work / "giga"),
        "0.x": ours(work / "old-line", environment=old_line, **token_keys(corpus)),
        **floors_of(inputs, "tokens", corpus, gpt2),
    }
    same_stream = list(sides.keys() - {"shuffled"})
    if times == 1:
        environment = {"PYTHONPATH": os.pathsep.join(str(TOOLS / name) for name in ("transformers", "datatrove"))}
        sides["datatrove"] = Side(
            program("tokens_datatrove", corpus, work / "trove", gpt2), work / "trove", environment
        )
    else:
        sides["one worker"] = ours(work / "one", workers=1, **token_keys(corpus))
        sides["smollm2"] = ours(work / "smollm2", **token_keys(corpus, SMOLLM2))
        recipe = ours(work / "dagster", **token_keys(corpus)).command[-1]
        command = [Path(sys.executable).with_name("dagster"), "asset", "materialize", "--select", "*"]
        command += ["-m", "shardwright.pipelines.definitions", "--partition-range", "00...15"]
        sides["dagster"] = Side(command, work / "dagster", {"SHARDWRIGHT_RECIPES": str(recipe)})
        same_stream += ["one worker", "dagster"]
    found = alternate(sides, runs, corpus)

    require_equal(label, [stream_digest(sides[name].out) for name in same_stream])
    require_copy(sides)
    documents = [documents_of(joined(sides[name].out)) for name in ("ours", "shuffled")]
    if times == 1:
        documents.append(
            documents_of(np.concatenate([np.fromfile(p, np.uint16) for p in (work / "trove").glob("*.ds")]))
        )
    require_equal(label, documents)

    job, mine = f"{label} of text to GPT-2 shards", found["ours"]
    yield row(job, "a pool with tiktoken", mine, found["pool"]) | {"io": bare_io_seconds(corpus, work / "ours", work)}
    yield row(f"{job}, shuffled", "the pool, unshuffled", found["shuffled"], found["pool"])
    yield row(f"{job}, tokenizers 0.x installed", "the pool", found["0.x"], found["pool"])
    yield row(job, "a bare script, tokenizers 1.0", mine, found["tokenizers"])
    yield row(job, "a bare script, gigatoken", mine, found["gigatoken"])
    if times == 1:
        yield row(job, "datatrove", mine, found["datatrove"])
    else:
        yield row(job, "ours on one worker", mine, found["one worker"])
        yield row(job, "ours through Dagster", mine, found["dagster"])
        yield row(job, "ours with SmolLM2's tokenizer", mine, found["smollm2"])
    yield from (row(job, name, mine, found[name]) for name in (FLOOR, FLOOR_WITH_COPY))
    for side in sides.values():
        side.clear()


def tokens_100mb(inputs, runs):
    return _tokens(inputs, runs, 1, "100 MB")


def tokens_1gb(inputs, runs):
    return _tokens(inputs, runs, 10, "1 GB")


def _compare(inputs, runs, job, against, mine, theirs, records, source=None, floors=None, floor_records=None):
    floors = floors or {}
    found = alternate({"ours": mine, "theirs": theirs} | floors, runs, source)
    require_equal(job, [records(mine.out), records(theirs.out), *(floor_records(each.out) for each in floors.values())])
    require_copy(floors)
    io_seconds = bare_io_seconds(source, mine.out, inputs.work)
    for side in (mine, theirs, *floors.values()):
        side.clear()
    yield row(job, against, found["ours"], found["theirs"]) | {"io": io_seconds}
    yield from (row(job, name, found["ours"], found[name]) for name in floors)


def _optimize(inputs, runs, name, job, key, *arguments, **with_floors):
    def records(out):
        import litdata
        from litdata.streaming.serializers import ImageSerializer, JPEGSerializer

        undecoded = {"image": ImageSerializer(), "jpeg": JPEGSerializer()}  # decoding would need torchvision
        for each in undecoded.values():
            each.deserialize = bytes
        return Counter(map(key, litdata.StreamingDataset(str(out), serializers=undecoded)))

    outs = {who: inputs.work / who for who in ("shardwright", "litdata")}
    sides = [Side(program(name, who, out, *arguments), out) for who, out in outs.items()]
    return _compare(inputs, runs, job, "litdata.optimize", *sides, records, *arguments[:1], **with_floors)


def tensors(inputs, runs):
    def floor_records(out):
        tensors = (each for path in out.glob("*.bin") for each in np.fromfile(path, np.float32).reshape(-1, 4096, 128))
        return Counter(map(xxhash.xxh3_64_intdigest, tensors))

    def key(tensor):
        return xxhash.xxh3_64_intdigest(tensor.numpy())

    floors = floors_of(inputs, "tensors")
    return _optimize(inputs, runs, "tensors", "448 tensors to LitData", key, floors=floors, floor_records=floor_records)


def small_records(inputs, runs):
    def floor_records(out):
        return Counter(key(each) for path in out.glob("*.json") for each in orjson.loads(path.read_bytes()))

    def key(record):
        return tuple(record.items())

    job, floors = "200,000 small records to LitData", floors_of(inputs, "small_records")
    return _optimize(inputs, runs, "small_records", job, key, floors=floors, floor_records=floor_records)


def log_mels(inputs, runs):
    def records(out):
        found = Counter()
        for path in (out / "latest" if (out / "latest").exists() else out).glob("*.tar"):
            with tarfile.open(path) as tar:
                arrays = [next(iter(np.load(io.BytesIO(tar.extractfile(each).read())).values())) for each in tar]
            described = [(each.dtype.name, each.shape, xxhash.xxh3_64_intdigest(each.copy())) for each in arrays]
            found.update(zip(described[::2], described[1::2], strict=True))
        return found

    source, out = inputs.log_mels(), inputs.work / "tarwriter"
    members = {"input.npz": ["input_features"], "labels.npz": ["labels"]}
    keys = {"steps": [{"drop_nonfinite": {"fields": ["input_features"]}}], "shuffle": True, "chunk": {"rows": 50}}
    mine = ours(inputs.work / "ours", inputs=str(source), output={"format": "webdataset", "members": members}, **keys)
    theirs = Side(program("log_mels_tarwriter", source, out), out)
    return _compare(inputs, runs, "500 log-mels to WebDataset", "a pool with TarWriter", mine, theirs, records, source)


def shuffle_map_save(inputs, runs):
    def records(out, read=sw.open):
        """With whether they are out of the input's order. Each side has an order of its own."""
        found = [(hash(each["text"]), each["length"]) for each in read(out)]
        return Counter(found), [text for text, _ in found[:100]] != list(map(hash, islice(inputs.texts(), 100)))

    source = inputs.saved_dataset(10)
    outs = {who: inputs.work / who for who in ("shardwright", "datasets")}
    sides = [Side(program("shuffle_map_save", who, source, out), out) for who, out in outs.items()]
    # Our build borrows the texts from its input, so no floor keeps a copy.
    flags = {
        FLOOR: [],
        "its floor, mapping first": ["--map-first"],
        "its floor, checking and mapping first": ["--map-first", "--check"],
    }
    variants = {
        name: floor("shuffle_map_save", inputs.work / f"floor-{len(own)}", source, *own) for name, own in flags.items()
    }
    floors = variants, partial(records, read=arrow_rows)
    return _compare(inputs, runs, "1 GB shuffled, mapped and saved", "datasets", *sides, records, source, *floors)


def few_shot(inputs, runs):
    def records(out, read=sw.open):
        rows = map(itemgetter("prompt", "target", "input_ids", "continuation_span"), read(out))
        return [hash((prompt, target, *ids, *span)) for prompt, target, ids, span in rows]

    folder, out = inputs.questions(), inputs.work / "datasets"
    questions = folder / "questions.jsonl"
    steps = [{"few_shot": GPT2 | {"task": "language_modeling", "shots": 5}}]
    mine = ours(inputs.work / "ours", inputs=str(questions), steps=steps, chunk={"count": 2}, output={"format": "hf"})
    given = questions, folder / "shots.npy", tokenizer_file(GPT2)
    theirs = Side(program("few_shot_datasets", *given, out), out)
    floors = floors_of(inputs, "few_shot", *given), partial(records, read=arrow_rows)
    return _compare(inputs, runs, "100,000 five-shot prompts", "datasets.map", mine, theirs, records, folder, *floors)


def chat(inputs, runs):
    def records(out):
        return [hash(tuple(each["input_ids"])) for each in sw.open(out)]

    from huggingface_hub import snapshot_download

    chats, out = inputs.chats(), inputs.work / "datasets"
    folder = snapshot_download(SMOLLM2["tokenizer"], revision=SMOLLM2["revision"], allow_patterns="*.json")
    mine = ours(inputs.work / "ours", inputs=str(chats), steps=[{"chat": SMOLLM2}], output={"format": "hf"})
    theirs = Side(program("chat_datasets", chats, folder, out), out, {"PYTHONPATH": str(TOOLS / "transformers")})
    return _compare(inputs, runs, "30,000 conversations to tokens", "datasets.map", mine, theirs, records, chats)


def images(inputs, runs):
    def key(record):
        image = record["image"]
        return record["class"], hash(image if isinstance(image, bytes) else image.tobytes())

    def floor_records(out):
        files = ((int(path.stem), np.fromfile(path, np.uint8).reshape(-1, 224 * 224 * 3)) for path in out.glob("*.bin"))
        return Counter((label, hash(each.tobytes())) for label, pictures in files for each in pictures)

    photos, job = inputs.photos(), "The same, resized to 224 × 224"
    floors = floors_of(inputs, "resized_images", photos, 224)
    yield from _optimize(inputs, runs, "images", "5,000 JPEG files to LitData", key, photos)
    yield from _optimize(inputs, runs, "images", job, key, photos, 224, floors=floors, floor_records=floor_records)


JOBS = [tokens_100mb, tokens_1gb, tensors, small_records, log_mels, shuffle_map_save, few_shot, chat, images]

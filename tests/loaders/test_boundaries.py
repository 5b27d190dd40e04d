import pickle
import struct
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.formats import megatron
from shardwright.loaders import documents as module
from support.building import folder_in_memory, quick_build, write_jsonl
from support.loading import plain_npy
from support.packed_loss import losses
from support.tokenizing import on_old_line

MARK = 1
DOCUMENTS = [[*range(10, 14), MARK], [20, 21, MARK], [*range(30, 36), MARK], [40, MARK]]


def lists(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def reference(rows):
    """A batch, from rows of (token, its document), each with one token more than the batch. None is padding."""
    batch = {name: [] for name in ("input_ids", "labels", "shift_labels", "position_ids")}
    lengths = []
    for row in rows:
        labels = [-100] + [
            token if own is not None and own == row[place][1] else -100 for place, (token, own) in enumerate(row[1:])
        ]
        runs = [len(list(run)) for _, run in groupby(own for _, own in row[:-1])]
        batch["input_ids"].append([token for token, _ in row[:-1]])
        batch["labels"].append(labels[:-1])
        batch["shift_labels"].append(labels[1:])
        batch["position_ids"].append([position for run in runs for position in range(run)])
        lengths += runs
    return batch | {"cu_seqlens": [0, *accumulate(lengths)], "max_seqlen": max(lengths)}


def owned(documents):
    return [(token, number) for number, document in enumerate(documents) for token in document]


def save_megatron(prefix, documents):
    """Another writer's pair, in which a document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths, firsts = [len(each) for each in sequences], [0, *accumulate(map(len, documents))]
    pointers = [4 * start for start in accumulate(lengths, initial=0)][:-1]
    index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), len(firsts))
    index += struct.pack(f"<{len(lengths)}i{len(lengths) + len(firsts)}q", *lengths, *pointers, *firsts)
    Path(f"{prefix}.idx").write_bytes(index)
    np.array([token for each in sequences for token in each], "<i4").tofile(f"{prefix}.bin")


def built(folder, documents, format, **keys):
    inputs = [{"input_ids": document} for document in documents]
    return quick_build(folder, inputs=inputs, output={"format": format, "path": format}, **keys).path


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 4), max_size=3), min_size=2, max_size=14),
    st.sampled_from(["bos", "eos"]),
    st.integers(1, 9),
    st.none() | st.just(1),
    st.data(),
)
def test_batches_equal_a_plain_reference_from_an_index_and_from_a_token(shapes, kind, seq_len, seed, data):
    numbers = iter(range(2, 1000))
    sentences = [[[next(numbers) for _ in range(length)] for length in shape] for shape in shapes]
    bare = [[token for each in document for token in each] for document in sentences]
    marked = [[MARK, *each] if kind == "bos" else [*each, MARK] for each in bare]
    streams = {"index": owned(bare), "token": owned(marked)}
    assume(len(streams["index"]) > 2 * seq_len)

    with folder_in_memory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(megatron, "_BLOCK_DOCUMENTS", data.draw(st.sampled_from([1, 3, 256])))
        patch.setattr(megatron, "_REMEMBERED_BLOCKS", data.draw(st.sampled_from([3, 99])))
        paths = {source: Path(name) / source for source in streams}
        for path in paths.values():
            path.mkdir()
        cut = data.draw(st.integers(1, len(shapes) - 1))
        for number, part in enumerate([sentences[:cut], sentences[cut:]]):
            save_megatron(paths["index"] / f"train_{number}", part)
        tokens = np.array([token for token, _ in streams["token"]], np.uint16)
        for number, part in enumerate(np.split(tokens, [cut])):
            np.save(paths["token"] / f"train_{number}.npy", part)

        options = {"seq_len": seq_len, "seed": seed, "boundaries": True}
        loaders = {
            "index": sw.TokenLoader(paths["index"], 2, **options),
            "token": sw.TokenLoader(paths["token"], 2, **options, **{kind: MARK}),
            "mix": sw.MixedLoader(
                paths, {"index": 1, "token": 2}, 3, **options, **{kind: MARK}, check_tokenizers=False
            ),
        }
        for source, loader in loaders.items():
            for step in range(6):
                ranges = loader._ranges_of(step)
                rows = [streams[each.source or source][each.start : each.stop + 1] for each in ranges]
                assert lists(next(loader)) == reference(rows)


@pytest.mark.parametrize("format", ["megatron", "npy", "llmc"])
def test_our_own_shards_give_the_same_batch_also_as_tensors_and_after_pickling(tmp_path, monkeypatch, format):
    import torch

    monkeypatch.setattr(megatron, "_BLOCK_DOCUMENTS", 1)
    path = built(tmp_path, DOCUMENTS, format, chunk={"tokens": 8})
    token = {} if format == "megatron" else {"eos": MARK}
    loader = sw.TokenLoader(path, 2, 4, boundaries=True, tensors="torch", **token)
    first, second = next(loader), next(pickle.loads(pickle.dumps(loader)))
    rows = [owned(DOCUMENTS)[start : start + 5] for start in range(0, 16, 4)]
    assert (lists(first), lists(second)) == (reference(rows[:2]), reference(rows[2:]))
    assert type(first.pop("max_seqlen")) is int and first.pop("cu_seqlens").dtype == torch.int32
    assert all(each.dtype == torch.int64 and each.is_contiguous() for each in first.values())


@pytest.mark.parametrize("format", ["megatron", "npy"])
def test_packed_token_shards_are_also_cut_at_each_rows_edge(tmp_path, format):
    pack = {"length": 5, "strategy": "best_fit", "overlong": "truncate", "pad_id": MARK}
    path = built(tmp_path, [[*range(10, 19), MARK], [20, 21, MARK]], format, pack=pack)
    batch = next(sw.TokenLoader(path, 1, 9, boundaries=True, eos=MARK))
    assert batch["shift_labels"].tolist() == [[11, 12, 13, 14, -100, 21, MARK, -100, -100]]
    with pytest.raises(sw.RecipeError, match="is packed, and does not store where documents begin"):
        sw.TokenLoader(path, 1, 9, boundaries=True)
    with pytest.raises(sw.RecipeError, match=r"padded with the id 1, which \w+ cannot tell from text"):
        sw.TokenLoader(path, 1, 9, boundaries=True, eos=2)


def test_rows_of_a_later_append_begin_after_a_short_one(tmp_path):
    for number, tokens in enumerate([range(10, 16), range(20, 29)]):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", [{"input_ids": list(tokens)}])
        path = quick_build(tmp_path, pack={"length": 4}, output={"format": "npy", "mode": "append"}).path
    assert next(sw.TokenLoader(path, 1, 14, boundaries=True, eos=MARK))["cu_seqlens"].tolist() == [0, 4, 6, 10, 14]


def test_boundaries_that_cannot_be_known_are_refused_and_a_token_that_never_comes_is_told(tmp_path, monkeypatch):
    path = plain_npy(tmp_path / "plain", [100])
    for options, message in [
        ({"boundaries": True}, "is npy, and does not store where documents begin"),
        ({"eos": 1}, "only boundaries=True uses"),
        ({"boundaries": 50256}, "give a token's id as bos or eos"),
        ({"boundaries": True, "bos": 1, "eos": 2}, "not both"),
        ({"boundaries": True, "eos": "</s>"}, "eos must be a whole number"),
    ]:
        with pytest.raises(sw.RecipeError, match=message):
            sw.TokenLoader(path, 1, 4, **options)
    monkeypatch.setattr(module, "_SUSPICIOUS_TOKENS", 30)
    right, wrong = (sw.TokenLoader(path, 1, 4, boundaries=True, eos=eos) for eos in (7, 128_001))
    with pytest.warns(UserWarning, match="in none of the 30 tokens read so far") as caught:
        for _ in range(20):
            next(right), next(wrong)
    assert len(caught) == 1


def test_an_index_that_is_damaged_or_overwritten_is_named(tmp_path):
    save_megatron(tmp_path / "train", [[each] for each in DOCUMENTS])
    loader, index = sw.TokenLoader(tmp_path, 1, 4, boundaries=True), tmp_path / "train.idx"
    next(loader)
    index.write_bytes(index.read_bytes()[:-40] + struct.pack("<5q", 0, 1, 2, 3, 4) + b"\0")
    with pytest.raises(sw.DataError, match=r"train\.idx is gone"):
        next(loader)
    index.write_bytes(index.read_bytes()[:-41] + struct.pack("<5q", -7, 1, 2, 3, 4))
    with pytest.raises(sw.DataError, match=r"train\.idx is damaged"):
        next(sw.TokenLoader(tmp_path, 1, 4, boundaries=True))


def packed_reference(pad_id):
    """The documents under best fit at length 8."""
    rows = [owned([DOCUMENTS[number] for number in row]) for row in ([0, 1], [2], [3])]
    return reference([row + [(pad_id, None)] * (9 - len(row)) for row in rows])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("format", "pack", "pad_id"),
    [
        ("parquet", {"pad_id": 0}, None),
        ("jsonl", {}, None),
        ("hf", {"pad_id": MARK, "seq_lengths": "omit"}, MARK),
        ("litdata", {"pad_id": 7, "seq_lengths": "with_padding"}, 7),
        ("mds", {}, 7),
        ("webdataset", {"pad_id": 0}, None),
    ],
)
def test_packed_rows_of_each_format_collate_to_the_reference(tmp_path, format, pack, pad_id):
    rows = sw.open(built(tmp_path, DOCUMENTS, format, pack={"length": 8, "strategy": "best_fit"} | pack))
    rows = sorted(rows, key=lambda row: row["input_ids"][0])
    assert lists(sw.collate_packed(rows, pad_id=pad_id, tensors="numpy")) == packed_reference(pad_id or 0)


def test_collating_keeps_masked_labels_and_other_fields_of_each_token():
    first = {"input_ids": [5, 6, 7], "position_ids": [0, 1, 0], "labels": [-100, 6, 7], "weight": [0.5, 1.0, 2.0]}
    second = {"input_ids": [8, 9], "position_ids": [0, 1], "labels": [-100, -100], "weight": [1.0, 1.0]}
    rows = [row | {"attention_mask": [1] * len(row["labels"]), "__key__": "abc"} for row in (first, second)]
    assert lists(sw.collate_packed(rows)) == {
        "input_ids": [[5, 6, 7], [8, 9, 0]],
        "position_ids": [[0, 1, 0], [0, 1, 0]],
        "weight": [[0.5, 1, 2], [1, 1, 0]],
        "labels": [[-100, 6, -100], [-100, -100, -100]],
        "shift_labels": [[6, -100, -100], [-100, -100, -100]],
        "cu_seqlens": [0, 2, 3, 5, 6],
        "max_seqlen": 2,
    }
    with pytest.raises(sw.DataError, match="takes rows with input_ids and position_ids"):
        sw.collate_packed([{"input_ids": [1]}])
    with pytest.raises(sw.DataError, match="equally long"):
        sw.collate_packed([first | {"labels": [1]}])
    with pytest.warns(UserWarning, match=r"partial\(collate_packed, pad_id=3\)"):
        sw.collate_packed([{"input_ids": [5] + [3] * 8, "position_ids": [0, *range(8)]}])


@pytest.mark.slow
def test_a_documents_loss_is_the_same_packed_and_alone(tmp_path):
    # One more token is the last target, and begins a document of its own.
    stream, length = [*DOCUMENTS, [50, MARK]], sum(map(len, DOCUMENTS))
    rows = sw.open(built(tmp_path, DOCUMENTS, "parquet", pack={"length": 9, "strategy": "best_fit", "pad_id": 0}))
    batches = [
        next(sw.TokenLoader(built(tmp_path, stream, "megatron"), 1, length, boundaries=True)),
        next(sw.TokenLoader(built(tmp_path, stream, "npy"), 1, length, boundaries=True, eos=MARK)),
        sw.collate_packed(sorted(rows, key=lambda row: row["input_ids"][0]), tensors="numpy"),
    ]
    alone, packed = on_old_line(losses, batches, DOCUMENTS)
    for found in packed:
        assert [loss for loss in found["documents"] if loss] == pytest.approx(alone, rel=1e-5)
        assert found["totals"] == pytest.approx([sum(alone)] * 2, rel=1e-5)
        assert found["without positions"][1] != pytest.approx(alone[1], rel=1e-2)

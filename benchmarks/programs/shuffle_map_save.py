"""Usage: shuffle_map_save.py shardwright|datasets SAVED_DATASET OUT."""

import sys


def with_length(table):
    return table.append_column("length", [[len(text) for text in table["text"].to_pylist()]])


def with_lengths(batch):
    return {"length": [len(text) for text in batch["text"]]}


if __name__ == "__main__":
    who, source, out = sys.argv[1:]
    if who == "shardwright":
        import shardwright as sw

        steps = [{"map": {"function": with_length, "batch": "arrow"}}]
        sw.build(sw.Recipe(inputs=source, steps=steps, shuffle=True, output={"path": out, "format": "hf"}), workers=2)
    else:
        import datasets

        dataset = datasets.load_from_disk(source).shuffle(seed=0, keep_in_memory=True)
        dataset = dataset.map(with_lengths, batched=True, num_proc=2, cache_file_name=f"{out}.work/mapped.arrow")
        dataset.save_to_disk(out, num_proc=2)

"""Tokenize text into `.npy` shards, put them on the Hugging Face Hub, and read them by rank.

    python examples/token_shards.py [TEXTS.jsonl]                      # on this disk only
    python examples/token_shards.py [TEXTS.jsonl] --repo OWNER/NAME    # after `hf auth login`

Each line of the file has `text`; without one, some made-up lines are used. A new repository is private.
"""

import argparse

import shardwright as sw

MADE_UP = [{"text": f"{a} times {b} is {a * b}."} for a in range(40) for b in range(40)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="?")
    parser.add_argument("--repo", help="the dataset on the Hub to upload to")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--tokens", default="4000", help="in each shard, such as 100M")
    arguments = parser.parse_args()

    recipe = sw.Recipe(
        inputs=arguments.texts or MADE_UP,
        steps=[{"tokenize": {"tokenizer": arguments.tokenizer, "eos": "<|endoftext|>"}}],
        shuffle=True,
        splits={"val": {"chunks": 1}, "train": "rest"},
        chunk={"tokens": arguments.tokens},
        output={"path": "shards/tokens", "format": "npy"},
    )
    folder = sw.build(recipe).path  # one version, without the cache
    # `push` returns the address of its commit, so that all ranks and restarts read the same shards.
    data = sw.push(folder, f"hf://datasets/{arguments.repo}") if arguments.repo else folder

    print(f"reading {data}")
    for rank in range(2):
        # As after a restart: `start_step` gives the batch that an unbroken run has at that step.
        loader = sw.TokenLoader(data, batch_size=2, seq_len=8, rank=rank, world_size=2, split="train", start_step=3)
        x, _ = loader.next_batch()
        print(f"rank {rank}, step 3: {x.tolist()}")


if __name__ == "__main__":
    main()

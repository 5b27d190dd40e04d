"""Train a tiny language model on CPU, on a mix of two sources that changes in mid-run.

    python train_resumable.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 train_resumable.py --steps 400
    python train_resumable.py --steps 600 --weights '{"products": 1, "sums": 9}'

Kill it at any time, and run it again on any number of ranks, or under other weights: each source goes on from where
it was. With no --data it first builds two small datasets under the current folder. Each step prints one line of JSON.
"""

import argparse
import json
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw

VOCABULARY = 256
SEQ_LEN = 32
GLOBAL_BATCH = 8  # sequences: keep this fixed, and the world size is free to change
ACCUMULATION = 2
SAVE_EVERY = 5
WEIGHTS = {0: {"products": 3, "sums": 1}, 10: {"products": 1, "sums": 1}}


def build_data() -> dict[str, str]:
    """Tables of arithmetic, one token for each byte. Every rank may call this: one builds and the others wait."""
    pairs = [(a, b) for a in range(12) for b in range(12)]
    texts = {
        "products": [f"{a} times {b} is {a * b}.\n" for a, b in pairs],
        "sums": [f"{a} plus {b} is {a + b}.\n" for a, b in pairs],
    }
    sources = {}
    for name, lines in texts.items():
        recipe = sw.Recipe(
            inputs=[{"input_ids": list(line.encode())} for line in lines],
            chunk={"tokens": 500},
            output={"path": name, "format": "npy", "dtype": "uint16"},
        )
        sources[name] = str(sw.build(recipe).path)
    return sources


def save(checkpoint: dict, path: Path) -> None:
    """Whole or absent, wherever the process is killed."""
    partial = path.with_suffix(".partial")
    torch.save(checkpoint, partial)
    partial.replace(path)


def train(sources: dict[str, str], weights: dict, steps: int, checkpoint_path: Path) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if GLOBAL_BATCH % world_size:
        raise SystemExit(f"the number of ranks must divide {GLOBAL_BATCH}")
    loader = sw.MixedLoader(
        sources,
        weights,
        GLOBAL_BATCH // world_size,
        SEQ_LEN,
        rank,
        world_size,
        tokens_per_step=ACCUMULATION * GLOBAL_BATCH * SEQ_LEN,  # so the schedule counts the optimizer's steps
        seed=7,
        tensors="torch",
        check_tokenizers=False,  # bytes need no tokenizer, so the manifests name none
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.GELU(), nn.Linear(32, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        # With the step, a run that began on a TokenLoader can go on as a mix.
        loader.load_state_dict(checkpoint["loader"], step=checkpoint["step"])

    for step in range(loader.step, steps):
        loss, fingerprint = torch.zeros(()), 0
        optimizer.zero_grad()
        for _ in range(ACCUMULATION):
            x, y = loader.next_batch()
            share = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten()) / (ACCUMULATION * world_size)
            share.backward()
            loss += share.detach()
            # Only to show that the global batch is the same on any world size.
            gathered = [torch.empty_like(x) for _ in range(world_size)]
            dist.all_gather(gathered, x)
            fingerprint = zlib.crc32(torch.cat(gathered).numpy(), fingerprint)
        for tensor in (loss, *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(tensor)
        optimizer.step()

        if rank == 0:
            if (step + 1) % SAVE_EVERY == 0:
                save({"step": step + 1} | {name: part.state_dict() for name, part in parts.items()}, checkpoint_path)
            report = {"step": step, "loss": loss.item(), "batches": f"{fingerprint:08x}", "read": loader.progress()}
            print(json.dumps(report), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", help=f"token shards with ids below {VOCABULARY}; each path is a name too")
    parser.add_argument("--weights", type=json.loads, help="JSON: numbers by name, or those by step")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--rendezvous", default="env://", help="torch.distributed's init_method")
    arguments = parser.parse_args()

    sources = {path: path for path in arguments.data} if arguments.data else build_data()
    weights = arguments.weights or (dict.fromkeys(sources, 1) if arguments.data else WEIGHTS)
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    meeting = {"init_method": arguments.rendezvous} if world_size > 1 else {"store": dist.HashStore()}
    dist.init_process_group("gloo", rank=rank, world_size=world_size, **meeting)
    train(sources, weights, arguments.steps, arguments.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

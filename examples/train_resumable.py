"""Train a tiny language model on CPU. Kill it at any time, and run it again on any number of ranks.

    python train_resumable.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 train_resumable.py --steps 400

With no --data it first builds a small dataset under the current folder. Each step prints one line of JSON.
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


def build_data() -> str:
    """Times tables, one token for each byte. Every rank may call this: one builds and the others wait."""
    lines = (f"{a} times {b} is {a * b}.\n" for a in range(12) for b in range(12))
    recipe = sw.Recipe(
        inputs=[{"input_ids": list(line.encode())} for line in lines],
        chunk={"tokens": 500},
        output={"path": "times_tables", "format": "npy", "dtype": "uint16"},
    )
    return str(sw.build(recipe).path)


def save(checkpoint: dict, path: Path) -> None:
    """Whole or absent, wherever the process is killed."""
    partial = path.with_suffix(".partial")
    torch.save(checkpoint, partial)
    partial.replace(path)


def train(data: str, steps: int, checkpoint_path: Path) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if GLOBAL_BATCH % world_size:
        raise SystemExit(f"the number of ranks must divide {GLOBAL_BATCH}")
    loader = sw.TokenLoader(data, GLOBAL_BATCH // world_size, SEQ_LEN, rank, world_size, seed=7, tensors="torch")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.GELU(), nn.Linear(32, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    first_step = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        first_step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    for step in range(first_step, steps):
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
            report = {"step": step, "epoch": loader.epoch, "loss": loss.item(), "batches": f"{fingerprint:08x}"}
            print(json.dumps(report), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help=f"token shards with ids below {VOCABULARY}")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--rendezvous", default="env://", help="torch.distributed's init_method")
    arguments = parser.parse_args()

    data = arguments.data or build_data()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    meeting = {"init_method": arguments.rendezvous} if world_size > 1 else {"store": dist.HashStore()}
    dist.init_process_group("gloo", rank=rank, world_size=world_size, **meeting)
    train(data, arguments.steps, arguments.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

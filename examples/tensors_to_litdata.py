"""Write 448 tensors as a LitData dataset of exactly seven chunks of 64, on any number of workers.

    python examples/tensors_to_litdata.py [--workers 2] [--shape 4096 128]

A dataset that litdata wrote with uneven chunks gets the same seven from one command:

    shardwright convert uneven shards/tensors --format litdata --rows 64
"""

import argparse
from functools import partial

import torch

import shardwright as sw


def activations(index: int, shape: list[int]) -> torch.Tensor:
    """Stands in for a model's output: any function that returns a tensor will do."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(index))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write 448 tensors as a LitData dataset.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--shape", type=int, nargs="+", default=[4096, 128])
    arguments = parser.parse_args()

    result = sw.optimize(
        partial(activations, shape=arguments.shape),
        inputs=range(448),
        output_dir="shards/tensors",
        chunk_size=64,
        num_workers=arguments.workers,
    )
    print(f"{result.rows} tensors in {result.chunks_built + result.chunks_reused} chunks at {result.path}")


if __name__ == "__main__":
    main()

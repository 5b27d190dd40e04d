"""Usage: tensors.py shardwright|litdata OUT. 448 tensors of 4096 x 128, in chunks of 64."""

import importlib
import sys

import torch


def make(index):
    return torch.rand(4096, 128, generator=torch.Generator().manual_seed(index))


if __name__ == "__main__":
    importlib.import_module(sys.argv[1]).optimize(make, list(range(448)), sys.argv[2], chunk_size=64, num_workers=2)

"""Usage: tensors.py OUT. The tensors' bytes, end to end, in files of 32.

Torch is imported first and ended as usual, since that is the caller's script and no library's choice.
"""

import sys
from pathlib import Path

import torch
from bare import Synced, on_two


def write(first):
    with Synced(Path(sys.argv[1], f"{first:03d}.bin")) as file:
        for index in range(first, first + 32):
            file.write(torch.rand(4096, 128, generator=torch.Generator().manual_seed(index)).numpy())


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    on_two(write, range(0, 448, 32))

#!/usr/bin/env bash
# torch, for the readers that need it. On Linux, plain `torch` brings several GB of CUDA libraries, so only the CPU
# build will do.
set -euo pipefail

version=2.13.0
[[ "$(uname)" != Linux ]] || version+=+cpu

has_it='import importlib.metadata as m, sys; sys.exit(m.version("torch") != sys.argv[1])'
.venv/bin/python -c "$has_it" "$version" 2>/dev/null && exit 0
.venv/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt "torch==$version" || {
    echo "If pip cannot find torch $version, set PIP_EXTRA_INDEX_URL to PyTorch's index of CPU builds." >&2
    exit 1
}

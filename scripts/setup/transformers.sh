#!/usr/bin/env bash
# transformers needs tokenizers 0.x, and .venv holds 1.0. This installs the pair, with trl, in a folder of
# its own, which tests and benchmarks put on a subprocess's PYTHONPATH; the rest comes from .venv.
set -euo pipefail

target=.tools/transformers
packages=(
    transformers==5.27.1
    tokenizers==0.23.3
    safetensors==0.8.0
    regex==2026.12.23
    kernels==0.19.3
    tomlkit==0.15.3
    trl==1.20.0
    accelerate==1.16.0
)

[[ -f $target/installed && $(<"$target/installed") == "${packages[*]}" ]] && exit 0
rm -rf "$target"
.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --target "$target" "${packages[@]}"
echo "${packages[*]}" >"$target/installed"

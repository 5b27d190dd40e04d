#!/usr/bin/env bash
# MDS's own reader and writer, mosaicml-streaming, in an environment of its own: it needs an older numpy.
# Its cloud clients, torchvision and transformers are left out, and the CPU torch is the one in .venv.
set -euo pipefail

environment=.tools/mosaic
streaming=mosaicml-streaming==0.13.0
needs=("numpy<2.2" "xxhash<4" "zstd<2" "catalogue<3" brotli python-snappy pillow tqdm filelock requests)

wanted="$streaming ${needs[*]} $PWD"
[[ "$(cat "$environment/installed" 2>/dev/null)" == "$wanted" ]] && exit 0

rm -rf "$environment"
.venv/bin/python -m venv --without-pip "$environment"
install=(.venv/bin/uv pip install --quiet --native-tls --compile-bytecode --python "$environment/bin/python")
"${install[@]}" "${needs[@]}"
"${install[@]}" --no-deps "$streaming"

# A path file's folders come after the environment's own, so only what it lacks is borrowed.
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -c "$packages" >"$("$environment/bin/python" -c "$packages")/borrowed.pth"
echo "$wanted" >"$environment/installed"

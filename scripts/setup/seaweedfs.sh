#!/usr/bin/env bash
# Installs SeaweedFS, the S3 server that the tests start on loopback, as .tools/seaweedfs/bin/weed.
set -euo pipefail

prefix="$PWD/.tools/seaweedfs"
if [[ -x "$prefix/bin/weed" ]] || command -v weed >/dev/null; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "The S3 tests need SeaweedFS. Put its 'weed' on PATH, or install micromamba and run this again." >&2
    exit 1
fi
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge seaweedfs=4.18

#!/usr/bin/env bash
# Installs Azurite, the Azure Blob server that a test starts on loopback, into .tools/azurite.
set -euo pipefail

prefix=.tools/azurite
[[ ! -x $prefix/node_modules/.bin/azurite-blob ]] || exit 0
if ! command -v npm >/dev/null; then
    echo "The Azure test needs Node.js and npm." >&2
    exit 1
fi
# Later versions need Node.js 22.
npm install --loglevel=error --no-audit --no-fund --no-package-lock --ignore-scripts --prefix "$prefix" azurite@3.35.0

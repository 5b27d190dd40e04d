#!/usr/bin/env bash
# The tests of Dagster's UI drive the system's Chromium.
set -euo pipefail

if command -v chromium >/dev/null && command -v chromedriver >/dev/null; then
    exit 0
fi
if ! command -v apt-get >/dev/null || [[ "$(id -u)" != 0 ]]; then
    echo "The UI tests need 'chromium' and 'chromedriver' on PATH (Debian: chromium, chromium-driver)." >&2
    exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends chromium chromium-driver

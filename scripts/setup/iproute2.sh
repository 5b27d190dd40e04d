#!/usr/bin/env bash
# The Ray tests run in a network namespace that has nothing but loopback. Bringing that up takes `ip`.
set -euo pipefail

if PATH="$PATH:/usr/sbin:/sbin" command -v ip >/dev/null; then
    exit 0
fi
if ! command -v apt-get >/dev/null || [[ "$(id -u)" != 0 ]]; then
    echo "The Ray tests need the 'ip' command. Install your system's iproute2 package and run this again." >&2
    exit 1
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends iproute2

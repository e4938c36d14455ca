#!/usr/bin/env bash
# Installs mtdist into .venv and runs the demo: no GPU, no root, no data to download.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/install.sh"
exec "$root/.venv/bin/mtdist" demo "$@"

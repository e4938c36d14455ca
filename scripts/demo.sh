#!/usr/bin/env bash
# Installs mtdist into .venv and runs the demo: no GPU, no root, no data to download.
# Usage: scripts/demo.sh [mtdist demo flags]
set -euo pipefail
# shellcheck source=scripts/usage.sh
source "$(dirname "${BASH_SOURCE[0]}")/usage.sh"

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/install.sh"
exec "$root/.venv/bin/mtdist" demo "$@"

#!/usr/bin/env bash
# Checks mtdist's GPU path on one card, in under ten minutes and with no network, and writes a
# report. It installs nothing: it uses .venv if there is one, or else PYTHON (default: python3).
# Usage: scripts/gpu_check.sh [--report FILE] [--rehearse]
set -euo pipefail
# shellcheck source=scripts/usage.sh
source "$(dirname "${BASH_SOURCE[0]}")/usage.sh"

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
[[ -z ${PYTHON:-} && -x $root/.venv/bin/python ]] && python=$root/.venv/bin/python
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$root/benchmarks/gpu_check.py" "$@"

#!/usr/bin/env bash
# Makes .venv and installs mtdist in it. Needs Python 3.11 or later, and no root.
# Usage: scripts/install.sh [EXTRAS]   (a comma list such as plot,ctranslate2; dev adds the test tools)
# PYTHON picks the interpreter, and MTDIST_TORCH_VERSION the torch for a new .venv.
set -euo pipefail
# shellcheck source=scripts/usage.sh
source "$(dirname "${BASH_SOURCE[0]}")/usage.sh"

[[ ${1:-} != -* ]] || refuse_arguments
cd "$(dirname "${BASH_SOURCE[0]}")/.."

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "mtdist needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
    return 1
}

if [[ ! -x .venv/bin/pip ]]; then
    python=$(find_python)
    "$python" -m venv .venv
fi

# A stamp of what was installed lets later runs start at once, and without a network.
stamp=.venv/.installed${1:+-$1}
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing mtdist into .venv; the first time takes a few minutes." >&2
    if ! .venv/bin/pip show --quiet torch 2>/dev/null; then
        .venv/bin/pip install --quiet "torch==${MTDIST_TORCH_VERSION:-2.13.0}"
    fi
    .venv/bin/pip install --quiet --editable ".${1:+[$1]}"
    cp pyproject.toml "$stamp"
fi

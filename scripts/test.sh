#!/usr/bin/env bash
# Installs what it needs into .venv, then runs every check. Arguments go to pytest.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh dev
export PATH=$PWD/.venv/bin:$PATH

ruff check
ruff format --check
shellcheck scripts/*.sh benchmarks/*.sh .ci/run
mypy
lint-imports --no-logo
pytest --numprocesses 2 "$@"

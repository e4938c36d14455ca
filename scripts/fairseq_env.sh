#!/usr/bin/env bash
# Installs real fairseq 0.12.2 in an environment of its own: a test oracle and the benchmarks' baseline.
# Usage: scripts/fairseq_env.sh [DIR]   (default: .venv-fairseq; needs Python 3.11 and g++)
set -euo pipefail
# shellcheck source=scripts/usage.sh
source "$(dirname "${BASH_SOURCE[0]}")/usage.sh"

[[ ${1:-} != -* ]] || refuse_arguments
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
env_dir=${1:-$root/.venv-fairseq}
python=$env_dir/bin/python

if [[ -f $env_dir/.complete ]]; then
    echo "fairseq is already installed in $env_dir"
    exit 0
fi
command -v g++ >/dev/null || { echo "fairseq compiles C++ extensions: install g++ first." >&2; exit 1; }

"${PYTHON:-python3}" -m venv "$env_dir"
# Later pips reject the metadata of omegaconf 2.0.6.
"$python" -m pip install --quiet 'pip<24.1'
"$python" -m pip install --quiet "torch==${MTDIST_TORCH_VERSION:-2.13.0}" 'numpy<2' 'setuptools<80' wheel \
    cython sentencepiece hydra-core==1.0.7 omegaconf==2.0.6 regex sacrebleu bitarray tqdm cffi sacremoses
# Build isolation stays on: a build that sees torch asks for a C++ file that the sdist lacks.
"$python" -m pip install --quiet --no-deps fairseq==0.12.2

site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cat >"$site/fairseq_compat.py" <<'PY'
"""Lets fairseq 0.12.2 and hydra 1.0 run on a current Python and torch."""
import dataclasses
import os

# fairseq's checkpoints hold an argparse.Namespace.
os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")

_get_field = dataclasses._get_field


def _get_field_with_hashable_default(cls, name, *args):
    # Python 3.11 takes an unhashable default, such as a nested config, for a mutable one.
    default = getattr(cls, name, None)
    if isinstance(default, dataclasses.Field):
        default = default.default
    if dataclasses.is_dataclass(default) and type(default).__hash__ is None:
        type(default).__hash__ = object.__hash__
    return _get_field(cls, name, *args)


dataclasses._get_field = _get_field_with_hashable_default
PY
echo 'import fairseq_compat' >"$site/fairseq_compat.pth"

# The fused encoder path (inference only) calls a torch function whose signature has changed.
sed -i -E 's/(BT_version = )True/\1False/' \
    "$site/fairseq/modules/transformer_layer.py" "$site/fairseq/models/transformer/transformer_encoder.py"

"$python" -c 'import fairseq, torch; print("fairseq", fairseq.__version__, "on torch", torch.__version__)'
touch "$env_dir/.complete"

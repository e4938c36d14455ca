# shellcheck shell=bash
# Sourced first by a script whose opening comment is its usage. It answers -h and --help with that.

usage() { sed -n '2,/^set /s/^# //p' "$0"; }

refuse_arguments() {
    usage >&2
    exit 2
}

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    usage
    exit
fi

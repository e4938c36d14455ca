#!/usr/bin/env bash
# With corpora, flags or nothing, trains as this image's node. Anything else is run as a command.
set -euo pipefail

# A corpus's name decides first, since every file in a volume from Windows is executable.
corpus='\.(tsv|csv|xlsx|jsonl?|parquet|tmx)(\.[[:alnum:]]+)?$'
if (($#)) && [[ $1 != -* && ! ${1,,} =~ $corpus ]] && type -P -- "$1" >/dev/null; then
    exec "$@"
fi
touch "$MTDIST_STATUS_FILE" # the health check counts from here until the first update
exec "$(dirname "${BASH_SOURCE[0]}")/../scripts/train_multinode.sh" "$MTDIST_NODE" \
    --save-dir /checkpoints --status-file "$MTDIST_STATUS_FILE" "$@"

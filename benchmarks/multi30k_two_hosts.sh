#!/usr/bin/env bash
# Trains the multi30k recipe on two hosts, and scores the validation set and test2016 as papers do.
# The hosts are network namespaces joined by a cable, each with a disk that the other cannot see.
# Usage: benchmarks/multi30k_two_hosts.sh TOK_DIR WORK_DIR [mtdist train flags]
#   TOK_DIR is Multi30k's data/task1/tok. No root is needed.
set -euo pipefail
# shellcheck source=scripts/usage.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/usage.sh"

[[ $# -ge 2 && $1 != -* && $2 != -* ]] || refuse_arguments
# shellcheck source=benchmarks/two_hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/two_hosts.sh"

mkdir -p "$2/node0" "$2/node1"
text=$(realpath "$1") work=$(realpath "$2")
shift 2

# Runs a command on a host, where the work folder shows only that host's own files.
on() {
    # shellcheck disable=SC2016
    ip netns exec "$1" sh -c 'mount --bind "$0/$1" "$0" && cd "$0" && shift && exec "$@"' "$work" "$@"
}

run_node() {
    local node=$1
    shift
    on "$node" mtdist preprocess -s en -t de --trainpref "$text/train.lc.norm.tok" \
        --validpref "$text/val.lc.norm.tok" --spm-vocab-size 4000 --spm-model-type bpe --joined-dictionary
    on "$node" env MTDIST_DATA=data-bin MTDIST_RECIPE=multi30k \
        "$root/scripts/train_multinode.sh" "$node" --eval-tokenized-bleu "$@"
}

run_node node1 "$@" >"$work/node1.log" 2>&1 &
run_node node0 "$@" 2>&1 | tee "$work/node0.log"
wait $!

for split in val test_2016_flickr; do
    on node1 mtdist translate checkpoints/checkpoint_last.pt --beam 5 --lenpen 1.6 \
        -i "$text/$split.lc.norm.tok.en" -o "$split.de"
    echo -n "$split: "
    sacrebleu "$text/$split.lc.norm.tok.de" -i "$work/node1/$split.de" -tok none --force -w 2 -f text
done

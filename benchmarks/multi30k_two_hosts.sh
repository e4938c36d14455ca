#!/usr/bin/env bash
# Trains configs/multi30k.yaml from raw text on two hosts, and scores test2016.
# The hosts are network namespaces joined by a cable, each with a disk that the other cannot see.
# Usage: benchmarks/multi30k_two_hosts.sh RAW_DIR WORK_DIR [mtdist train flags]
#   RAW_DIR holds train, val and test_2016_flickr as .en.gz and .de.gz. No root is needed.
set -euo pipefail

if (($# < 2)); then
    sed -n '2,5s/^# //p' "$0" >&2
    exit 2
fi
# shellcheck source=benchmarks/two_hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/two_hosts.sh"

mkdir -p "$2/node0" "$2/node1"
raw=$(realpath "$1") work=$(realpath "$2")
shift 2

# Runs a command on a host, where the work folder shows only that host's own files.
on() {
    # shellcheck disable=SC2016
    ip netns exec "$1" sh -c 'mount --bind "$0/$1" "$0" && cd "$0" && shift && exec "$@"' "$work" "$@"
}

run_node() {
    local node=$1
    shift
    on "$node" mtdist preprocess -s en -t de --trainpref "$raw/train" --validpref "$raw/val" \
        --testpref "$raw/test_2016_flickr" --spm-vocab-size 8000 --joined-dictionary
    on "$node" env MTDIST_DATA=data-bin "$root/scripts/train_multinode.sh" "$node" "$@"
}

run_node node1 "$@" >"$work/node1.log" 2>&1 &
run_node node0 "$@" 2>&1 | tee "$work/node0.log"
wait $!

on node1 mtdist translate checkpoints/checkpoint_best.pt -i "$raw/test_2016_flickr.en.gz" -o test.de
sacrebleu "$raw/test_2016_flickr.de.gz" -i "$work/node1/test.de" -l en-de -w 2 -f text

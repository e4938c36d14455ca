#!/usr/bin/env bash
# Builds the CPU images from docker/Dockerfile and trains node0 against node1, with no Docker engine
# and no registry. Needs root, Debian's mmdebstrap, buildah and iproute2, and scripts/install.sh.
# Usage: scripts/docker_check.sh WORK_DIR   (it keeps the images, so a second run is quick)
# The build follows TORCH_INDEX (empty: pip's own index), PIP_CERT and a folder in PIP_FIND_LINKS.
set -euo pipefail
# shellcheck source=scripts/usage.sh
source "$(dirname "${BASH_SOURCE[0]}")/usage.sh"

[[ $# == 1 && $1 != -* && $EUID == 0 ]] || refuse_arguments
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
mkdir -p "$1"
work=$(realpath "$1")
buildah=(buildah --root "$work/images" --runroot "$work/run")
export BUILDAH_ISOLATION=chroot

make_base() {
    local container
    mmdebstrap --quiet --variant=apt bookworm "$work/base.tar"
    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$container" "$work/base.tar" /
    {
        echo "[global]"
        echo "${PIP_FIND_LINKS:+find-links = /mnt}"
        echo "${PIP_CERT:+cert = /etc/pip.crt}"
    } >"$work/pip.conf"
    "${buildah[@]}" copy --quiet "$container" "$work/pip.conf" /etc/pip.conf
    [[ -z ${PIP_CERT:-} ]] || "${buildah[@]}" copy --quiet "$container" "$PIP_CERT" /etc/pip.crt
    "${buildah[@]}" commit --quiet --rm "$container" mtdist-base
}

build() {
    # Docker's format, because the OCI's has no health check.
    "${buildah[@]}" build --format docker --layers --pull-never -f "$root/docker/Dockerfile" \
        --build-arg DEVICE=cpu --build-arg CPU_BASE=localhost/mtdist-base \
        ${TORCH_INDEX+--build-arg "TORCH_INDEX=$TORCH_INDEX"} \
        ${PIP_FIND_LINKS:+--volume "$PIP_FIND_LINKS:/mnt:ro"} \
        --target "$1" --tag "mtdist:$1" "$root"
}

if [[ -z ${MTDIST_IN_NAMESPACE:-} ]]; then # from there on, there is no way to the outside
    "${buildah[@]}" images mtdist-base &>/dev/null || make_base
    build node0
    build node1
fi
# shellcheck source=benchmarks/two_hosts.sh
source "$root/benchmarks/two_hosts.sh"

fail() {
    tail -n 30 "$work"/node?.log >&2
    echo "FAILED: $1" >&2
    exit 1
}

# Prints the words of a list in an image's config, such as its entry point.
configured() {
    "${buildah[@]}" inspect --format "{{range .Docker.Config.$2}}{{println .}}{{end}}" "$1"
}

# Runs a command in a node's container as an engine would: as the image's user, with its volumes.
inside() {
    local node=$1
    shift
    timeout 600 nsenter --net="/run/netns/$node" "${buildah[@]}" run --network host \
        --env "MTDIST_NODE0_ADDRESS=$MTDIST_NODE0_ADDRESS" --env OMP_NUM_THREADS=1 \
        --volume "$work/$node/data:/data" --volume "$work/$node/checkpoints:/checkpoints" \
        "$node" -- "$@"
}

run() { inside "$1" "${entry_point[@]}" "${@:2}"; }

wait_for() {
    local deadline=$((SECONDS + 180))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || fail "timed out waiting for: $*"
        sleep 1
    done
}

train() {
    for node in node0 node1; do
        run "$node" --encoder-layers 1 --decoder-layers 1 --max-tokens 512 --dropout 0 \
            --warmup-updates 50 --rendezvous-timeout 120 "$@" >"$work/$node.log" 2>&1 &
        pids[${node#node}]=$!
    done
}

expect_exit() {
    local pid status
    for pid in "${pids[@]}"; do
        wait "$pid" && status=0 || status=$?
        ((status == $1)) || fail "a node ended with status $status, not $1"
    done
}

# The container's first process, which is the one that `docker stop` signals.
first_process() {
    python -c 'import psutil, sys
family = psutil.Process(int(sys.argv[1])).children(recursive=True)
print(next(process.pid for process in family if process.name() == "tini"))' "$1"
}

pids=()
"${buildah[@]}" rm --all >/dev/null
rm -rf "${work:?}"/node?
for node in node0 node1; do
    "${buildah[@]}" from --pull-never --name "$node" "localhost/mtdist:$node" >/dev/null
    install -d -m 777 "$work/$node/data" "$work/$node/checkpoints"
done
mapfile -t entry_point < <(configured node0 Entrypoint | grep .)
health_check=$(configured node0 Healthcheck.Test | grep . | tail -n 1)

user=$(run node0 id -u)
((user > 0)) || fail "the image runs as root"
settings=$(run node0 grep -rh "" /opt/mtdist/configs)
[[ $settings != *MTDIST_TOKEN* ]] || fail "the image holds the token"
for node in node0 node1; do
    run "$node" python -c 'import pathlib, mtdist.data.toy_language as toy
toy.write_toy_corpus(pathlib.Path("text"), {"train": 8000, "valid": 100})'
    run "$node" mtdist preprocess -s en -t xx --trainpref text/train --validpref text/valid \
        --joined-dictionary --spm-vocab-size 400 --spm-model-type bpe 2>"$work/$node.log"
done
echo "passed: both images preprocess into their volumes, as user $user"

train --max-epoch 5
wait_for grep -q "begin training epoch 2" "$work/node1.log"
inside node1 "$health_check" | grep '"activity"' || fail "a node that trains is not healthy"
kill -TERM "$(first_process "${pids[1]}")"
expect_exit 143
grep -q "The same command resumes the run" "$work/node0.log" || fail "SIGTERM saved nothing"
echo "passed: SIGTERM to node1 saves the run and stops both"

sleep 2
inside node1 env MTDIST_HEALTHY_SECONDS=1 "$health_check" && fail "an idle node is healthy"
echo "passed: the health check tells work from silence"

train --max-epoch 5
expect_exit 0
grep -q "begin training epoch 1$" "$work/node0.log" && fail "the run began again"
run node1 mtdist translate /checkpoints/checkpoint_best.pt -i text/valid.en -o valid.out
bleu=$(run node1 sacrebleu text/valid.xx -i valid.out --score-only)
((${bleu%.*} >= 50)) || fail "BLEU is only $bleu"
echo "passed: the run resumes, $(grep -o 'network interface: [^ ]*' "$work/node0.log"), BLEU $bleu"

# A tiny random T5 stands in for a public model. Only node0 gets it.
PYTHONPATH=$root python -c 'import pathlib, sys, tests.support.pretrained as tiny
data = pathlib.Path(sys.argv[1])
tiny.write_tiny_model("t5", data / "base", data / "text")' "$work/node0/data" 2>/dev/null
chmod -R a+rX "$work/node0/data/base"
for node in node0 node1; do
    cp "$work/$node/data/text/train.xx" "$work/$node/data/text/train.de"
    run "$node" text/train -s en -t de --finetune-from-model base --lora-rank 4 --max-update 4 \
        --valid-size 8 --save-dir /checkpoints/tuned --rendezvous-timeout 120 >"$work/$node.log" 2>&1 &
    pids[${node#node}]=$!
done
expect_exit 0
run node1 mtdist export /checkpoints/tuned/checkpoint_last.pt --to peft -o adapters >/dev/null
[[ -s $work/node1/data/adapters/adapter_model.safetensors ]] || fail "the export has no adapters"
echo "passed: both images fine-tune node0's model with LoRA, and node1 exports the adapters"

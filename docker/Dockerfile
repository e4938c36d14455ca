# One image for each node, built from the repository's root:
#
#   docker build -f docker/Dockerfile --build-arg TORCH_BUILD="$(scripts/torch_build.sh)" \
#       --target node0 -t mtdist:node0 .
#
# and likewise node1. It needs no BuildKit. docs/docker.md says how to run the images.

ARG DEVICE=cuda
# Any Debian or Ubuntu whose python3 is 3.11 or later will do for either base. torch's wheel brings
# its own CUDA libraries and NCCL, and NVIDIA's bases would refuse drivers that the wheel suits.
ARG CUDA_BASE=docker.io/library/ubuntu:24.04
ARG CPU_BASE=docker.io/library/debian:12-slim

FROM ${CUDA_BASE} AS base-cuda
ARG TORCH_BUILD=cu130
# These ask NVIDIA's container toolkit for the host's driver and nvidia-smi, whatever their version.
# Some Kubernetes clusters mount the two in /usr/local/nvidia.
ENV TORCH_BUILD=${TORCH_BUILD} NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_DISABLE_REQUIRE=true \
    PATH=/usr/local/nvidia/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${CPU_BASE} AS base-cpu
ARG TORCH_BUILD=cpu
ENV TORCH_BUILD=${TORCH_BUILD}

# A stage of its own, so that no layer of the images holds the token. The clone may be private to
# its owner, and the images' user must read it.
FROM base-${DEVICE} AS source
COPY . /opt/mtdist
RUN sed -i /MTDIST_TOKEN/d /opt/mtdist/configs/cluster.env && chmod -R 755 /opt/mtdist

FROM base-${DEVICE} AS installed
RUN : "${TORCH_BUILD:?is empty, so scripts/torch_build.sh found no build for this machine}"
# tini passes signals on and reaps; the CPU kernels need g++, and --compile also Python's headers;
# NCCL needs the verbs libraries for InfiniBand and RoCE.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ ibverbs-providers python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/mtdist/.venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH_BUILD}
# Debian 12's own pip misreads some names in PyTorch's index.
RUN python3 -m venv --upgrade-deps /opt/mtdist/.venv \
    && pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch==$TORCH_VERSION"

ARG EXTRAS=excel,huggingface,parquet,plot,speech,tensorboard
COPY --from=source /opt/mtdist /opt/mtdist
RUN pip install "/opt/mtdist${EXTRAS:+[$EXTRAS]}" && rm -rf /opt/mtdist/build

# Any user may write the volumes, so that `docker run --user` works with named volumes too.
RUN useradd --uid 10001 --create-home mtdist && install -d -m 777 /data /checkpoints /cache
USER 10001
WORKDIR /data
VOLUME ["/data", "/checkpoints", "/cache"]
ENV MTDIST_DATA=/data/data-bin MTDIST_STATUS_FILE=/tmp/mtdist-status.json XDG_CACHE_HOME=/cache

STOPSIGNAL SIGTERM
HEALTHCHECK --interval=1m CMD ["/opt/mtdist/docker/healthcheck.sh"]
ENTRYPOINT ["tini", "-s", "--", "/opt/mtdist/docker/entrypoint.sh"]

FROM installed AS node1
ENV MTDIST_NODE=node1

FROM installed AS node0
ENV MTDIST_NODE=node0
EXPOSE 29500

# Both nodes on one machine, on its CPU:
#
#   DATA=/path/to/folder docker compose -f docker/compose.yaml up --build
#
# That folder holds data-bin/. For text in it, also set: CORPUS=chat.tsv SOURCE_LANG=en TARGET_LANG=de
# With two GPUs, add: -f docker/compose.gpu.yaml

name: mtdist

x-node: &node
  environment:
    - MTDIST_NODE0_ADDRESS=node0
    - MTDIST_DATA=${CORPUS:-/data/data-bin}
    - MTDIST_SOURCE_LANG=${SOURCE_LANG:-}
    - MTDIST_TARGET_LANG=${TARGET_LANG:-}
    - MTDIST_LANG_PAIRS=${LANG_PAIRS:-}
    - MTDIST_BASE_MODEL=${BASE_MODEL:-}
    - HF_TOKEN
    # Without RECIPE this stays unset, so a data-bin gets multi30k and text gets mtdist's choices.
    - MTDIST_RECIPE${RECIPE:+=}${RECIPE:-}
    - MTDIST_TOKEN=${MTDIST_TOKEN:-}
  shm_size: 1gb
  ulimits:
    memlock: -1
  stop_grace_period: 5m # to finish the update and save

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args:
    DEVICE: cpu

x-data: &data ${DATA:?set DATA to the folder that holds the text or data-bin}:/data:ro

services:
  node0:
    <<: *node
    build: { <<: *build, target: node0 }
    volumes: [*data, "node0:/checkpoints", "cache:/cache"]
  node1:
    <<: *node
    build: { <<: *build, target: node1 }
    volumes: [*data, "node1:/checkpoints", "cache:/cache"]

volumes:
  node0:
  node1:
  cache:

# The tests' standard run. An epoch has an odd number of micro-batches, so that with two in an
# update, one rank has nothing to compute in the epoch's last.
arch: transformer_tiny
encoder-embed-dim: 32
share-all-embeddings: true
dropout: 0.2
attention-dropout: 0.1
activation-dropout: 0.1
label-smoothing: 0.1
lr: 5e-3
lr-scheduler: inverse_sqrt
warmup-updates: 5
weight-decay: 0.01
clip-norm: 1
batch-size: 20
required-batch-size-multiple: 1
max-update: 24
eval-bleu: true
eval-bleu-args: {beam: 2, max_len_b: 12}
log-interval: 1
precision: fp32
cpu: true

# A small transformer for Multi30k English-German (3.6M parameters), on two ranks.
#
# Data:    mtdist preprocess --spm-vocab-size 4000 --spm-model-type bpe --joined-dictionary ...
# Decode:  checkpoint_last, with --beam 5 --lenpen 1.6
# Score:   reproduced here; see docs/performance.md.
arch: transformer
encoder-layers: 4
decoder-layers: 3
encoder-embed-dim: 192
encoder-ffn-embed-dim: 512
encoder-attention-heads: 4
decoder-attention-heads: 4
encoder-normalize-before: true
decoder-normalize-before: true
share-all-embeddings: true
activation-fn: gelu

dropout: 0.15
attention-dropout: 0.05
word-dropout: 0.05
rdrop-alpha: 2
rdrop-start: 0.2
label-smoothing: 0.2

optimizer: muon
adam-betas: [0.9, 0.98]
lr: 0.01
lr-scheduler: trapezoid
warmup-updates: 150
weight-decay: 0.15
clip-norm: 1.0
max-tokens: 2048
max-epoch: 25
precision: int8  # on a CPU that suits it, and otherwise auto

eval-bleu: true
eval-bleu-args: {beam: 1, max_len_a: 1.5, max_len_b: 10}
no-epoch-checkpoints: true

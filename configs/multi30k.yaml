# Transformer-Tiny for Multi30k (2.3M parameters). This is not fairseq's transformer_tiny preset.
# Data: mtdist preprocess --spm-vocab-size 8000 --joined-dictionary ...
arch: transformer
encoder-layers: 4
decoder-layers: 4
encoder-embed-dim: 128
encoder-ffn-embed-dim: 256
encoder-attention-heads: 4
decoder-attention-heads: 4
encoder-normalize-before: true
decoder-normalize-before: true
share-all-embeddings: true
dropout: 0.2

label-smoothing: 0.1
adam-betas: [0.9, 0.98]
lr: 0.005
lr-scheduler: inverse_sqrt
warmup-updates: 400
clip-norm: 1.0
max-tokens: 2048
max-epoch: 20

eval-bleu: true
eval-bleu-args: {beam: 1, max_len_a: 1.5, max_len_b: 10}
best-checkpoint-metric: bleu
no-epoch-checkpoints: true

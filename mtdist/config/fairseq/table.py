"""This table says what becomes of each fairseq flag or value that is not an option of mtdist.

A rule lists flags without their dashes, and the first rule that matches applies:

    name        a switch                 name=a|b    these values, which may hold * as a wildcard
    name=*      any value                name!=a|b   any other value; these are harmless
    name=?      any value, or none

Only `name=a|b` also applies to a command that has an option of that name.
"""

import enum
from dataclasses import dataclass


class Command(enum.Flag):
    """These are the commands of fairseq that mtdist has a counterpart of."""

    PREPROCESS = enum.auto()
    TRAIN = enum.auto()
    VALIDATE = enum.auto()
    GENERATE = enum.auto()
    INTERACTIVE = enum.auto()
    SCORE = enum.auto()
    AVERAGE = enum.auto()


@dataclass(frozen=True)
class Rule:
    """A rule says how some commands treat some flags, and gives users the reason."""

    commands: Command
    flags: str
    reason: str = ""


class Ignored(Rule):
    """The flags have no effect in mtdist, and are accepted with a note."""


class Refused(Rule):
    """The flags would change the result in a way that mtdist lacks, so they are errors."""


@dataclass(frozen=True, kw_only=True)
class Rewritten(Rule):
    """The flags are other names for an option of mtdist. Any reason is shown as a note."""

    to: str
    """The option, as `name=value`, or as `name` to pass on the value that was given."""
    value_flag: str = ""
    """Another flag of fairseq's. Its value, or the option's own, beats the one in `to`."""


_PREPROCESS, _TRAIN, _VALIDATE = Command.PREPROCESS, Command.TRAIN, Command.VALIDATE
_GENERATE, _INTERACTIVE = Command.GENERATE, Command.INTERACTIVE
_DECODE = _GENERATE | _INTERACTIVE
_INFER = _DECODE | _VALIDATE
_MODEL = _TRAIN | _INFER
_ALL = _MODEL | _PREPROCESS

# fmt: off
_MODELS = [
    Refused(_TRAIN,
        "arch=fconv*|lstm*|lightconv*|multilingual_*|mbart_*|bart_*|bert_*|roberta*|xlm*|xmod_*"
        "|masked_lm|hf_gpt2*|transformer_lm*|transformer_ulm*|transformer_from_*|transformer*_align"
        "|*_parallel*|cmlm_*|insertion_*|levenshtein_*|nacrf_*|*nonautoregressive_*|dummy_model"
        "|convtransformer*|s2t_*|s2ut_*|s2spect_*|xm_*|wav2vec*|hubert*|tts_*|tacotron*|fastspeech*",
        "mtdist has only the transformer for one language pair, such as transformer_iwslt_de_en"),
    Refused(_ALL, "task!=translation", "mtdist has only the translation task"),
    Refused(_ALL, "user-dir=*",
        "mtdist runs no plug-ins. If this one only names a transformer's shape, drop the flag: the "
        "shape comes from the checkpoint, or from flags or a --config file"),
    Refused(_TRAIN,
        "adaptive-input adaptive-softmax-cutoff=* base-layers!=0 char-inputs cross-self-attention "
        "no-cross-attention encoder-xformers-att-config=* decoder-xformers-att-config=*",
        "mtdist's transformer has no such part"),
    Refused(_TRAIN, "no-decoder-final-norm",
        "a pre-norm decoder always ends with a norm. For a post-norm one, drop the flag"),
    Refused(_TRAIN,
        "encoder-layerdrop!=0 decoder-layerdrop!=0 encoder-layers-to-keep=* "
        "decoder-layers-to-keep=*",
        "mtdist neither drops nor prunes layers"),
    Refused(_TRAIN, "encoder-embed-path=* decoder-embed-path=*",
        "weights come only from a whole checkpoint, by --finetune-from-model"),
    Refused(_MODEL, "quantization-config-path=* quant-noise-pq!=0 quant-noise-scalar!=0",
        "mtdist does not train for quantization. mtdist export --to ctranslate2 can write int8"),
    Refused(_INFER, "model-overrides!={}",
        "a model runs as it was saved. Give the data-bin and the options for text as flags"),
    Ignored(_TRAIN, "decoder-output-dim=*", "the output layer is as wide as the decoder"),
    Ignored(_TRAIN, "export", "it is for TorchScript; see mtdist export"),
    Ignored(_TRAIN,
        "adaptive-softmax-dropout=* adaptive-softmax-factor=* tie-adaptive-proj "
        "tie-adaptive-weights base-shuffle=* base-sublayers=* quant-noise-pq-block-size=*",
        "it tunes a part that the model does not have"),
]

_OPTIMIZATION = [
    Rewritten(_TRAIN, "optimizer=cpu_adam", "--cpu-offload is what moves it to the CPU",
        to="optimizer=adam"),
    Refused(_TRAIN, "max-lr=*", "cosine peaks at --lr, and falls to --min-lr"),
    Refused(_TRAIN, "use-bmuf", "--sync-every takes local steps, by other rules"),
    Rewritten(_TRAIN, "store-ema", "the average is also what is validated and saved",
        to="average-decay=0.9999", value_flag="ema-decay"),
    Refused(_TRAIN, "optimizer-overrides!={}",
        "give --lr, --adam-betas and so on as flags, which hold after a restore too"),
    Refused(_TRAIN | _VALIDATE, "ignore-prefix-size!=0", "the loss covers every target token"),
    Ignored(_TRAIN, "ema-decay=*", "it needs --store-ema"),
    Ignored(_TRAIN, "ema-fp32 ema-seed-model=* ema-start-update=* ema-update-freq=*",
        "an average is kept in fp32, and follows every update from the first"),
    Ignored(_TRAIN, "momentum=*", "Adam has --adam-betas instead"),
    Ignored(_TRAIN, "use-old-adam", "there is one implementation of Adam"),
    Ignored(_TRAIN | _VALIDATE, "report-accuracy", "accuracy is not logged"),
    Ignored(_TRAIN,
        "max-epoch=-1 max-update=-1 stop-time-hours=-1 clip-norm=-1 save-interval-updates=-1 "
        "validate-interval-updates=-1 upsample-primary=-1 distributed-port=-1",
        "it is off by default"),
]

_PRECISION = [
    Rewritten(_MODEL, "amp", to="precision=fp16"),
    Rewritten(_MODEL, "memory-efficient-fp16", "training still keeps fp32 weights",
        to="precision=fp16"),
    Rewritten(_MODEL, "memory-efficient-bf16", "training still keeps fp32 weights",
        to="precision=bf16"),
    Rewritten(_TRAIN, "amp-init-scale=*", to="fp16-init-scale"),
    Rewritten(_TRAIN, "amp-scale-window=*", to="fp16-scale-window"),
    Ignored(_TRAIN, "amp-batch-retries=* fp16-scale-tolerance=* threshold-loss-scale=*",
        "each overflow skips the update and lowers the loss scale, down to --min-loss-scale"),
    Ignored(_TRAIN, "fp16-adam-stats fp16-no-flatten-grads fp32-reduce-scatter",
        "gradients are summed in fp32, and Adam's state is fp32"),
    Ignored(_TRAIN, "ddp-comm-hook=*", "--grad-compress sends gradients in fewer bits"),
]

_DATA = [
    Refused(_PREPROCESS, "alignfile=* align-suffix=*", "mtdist does not use word alignments"),
    Refused(_PREPROCESS, "output-format!=binary", "mtdist reads only binarised data"),
    Refused(_MODEL, "dataset-impl!=mmap|lazy|cached raw-text",
        "mtdist reads the mmap, lazy and cached formats. Binarise the text with mtdist preprocess"),
    Refused(_TRAIN, "curriculum!=0", "every epoch is shuffled"),
    Refused(_TRAIN, "skip-remainder-batch", "an epoch trains on every pair"),
    Refused(_TRAIN | _VALIDATE, "truncate-source",
        "pairs that are too long are left out. Cut the text before mtdist preprocess"),
    Refused(_VALIDATE, "max-source-positions!=1024 max-target-positions!=1024",
        "validate keeps to the model's own limits"),
    Refused(_TRAIN, "combine-valid-subsets combine-val",
        "each split is scored by itself. List them in --valid-subset, or join their text"),
    Refused(_TRAIN, "max-valid-steps=* nval=*", "a split is validated whole. Make a smaller one"),
    Ignored(_MODEL, "max-tokens=-1|0 batch-size=-1|0", "it counts as not given"),
    Ignored(_TRAIN, "max-tokens-valid=-1|0 batch-size-valid=-1|0", "it counts as not given"),
    Ignored(_MODEL, "lazy-load", "a data-bin's format is read from its files"),
    Ignored(_TRAIN | _VALIDATE, "skip-invalid-size-inputs-valid-test",
        "pairs that are too long are always left out, and counted"),
    Ignored(_MODEL,
        "left-pad-source left-pad-target required-seq-len-multiple=* num-batch-buckets=*",
        "padding does not change what a transformer computes"),
    Ignored(_MODEL,
        "grouped-shuffling update-epoch-batch-itr=* update-ordered-indices-seed "
        "fix-batches-to-gpus",
        "training draws new batches for each epoch"),
    Ignored(_ALL, "num-workers=* data-buffer-size=* use-plasma-view plasma-path=*",
        "there are no loader processes"),
    Ignored(_MODEL, "load-alignments", "mtdist does not use word alignments"),
    Ignored(_TRAIN, "ignore-unused-valid-subsets", "splits outside --valid-subset are never read"),
    Ignored(_TRAIN | _VALIDATE, "fixed-validation-seed=*", "validation has no dropout to seed"),
    Ignored(_TRAIN | _VALIDATE, "eval-bleu-detok-args=*",
        "Moses follows the data-bin's target language"),
]

_CHECKPOINTS = [
    Refused(_TRAIN | _DECODE, "checkpoint-suffix!= checkpoint-shard-count!=1",
        "a checkpoint is one file. Name it in full, or give each run a --save-dir"),
    Ignored(_TRAIN, "no-last-checkpoints", "checkpoint_last is always kept, to restart from"),
    Ignored(_TRAIN, "write-checkpoints-asynchronously save-async", "saving is always asynchronous"),
    Ignored(_TRAIN, "load-checkpoint-on-all-dp-ranks use-sharded-state",
        "every node has the whole checkpoint"),
]

_DEVICES = [
    Rewritten(_TRAIN, "offload-activations", "layers' inputs stay on the device",
        to="checkpoint-activations=true"),
    Ignored(_TRAIN, "heartbeat-timeout=-1|0", "--distributed-timeout always applies"),
    Rewritten(_TRAIN, "heartbeat-timeout=*", to="distributed-timeout"),
    Rewritten(_INFER, "local_rank=*", to="device-id"),
    Refused(_MODEL, "tpu", "mtdist runs on CUDA devices and CPUs"),
    Refused(_MODEL, "model-parallel-size!=1 pipeline-model-parallel",
        "a model too large for one GPU trains with --ddp-backend fully_sharded"),
    Ignored(_TRAIN, "zero-sharding=*", "--ddp-backend fully_sharded is what shards the optimizer"),
    Ignored(_MODEL,
        "pipeline-balance=* pipeline-checkpoint=* pipeline-chunks=* pipeline-devices=* "
        "pipeline-encoder-balance=* pipeline-encoder-devices=* pipeline-decoder-balance=* "
        "pipeline-decoder-devices=* slowmo-base-algorithm=* slowmo-momentum=* localsgd-frequency=*",
        "it tunes a kind of parallelism that is not in use"),
    Ignored(_TRAIN,
        "all-gather-list-size=* broadcast-buffers bucket-cap-mb=* distributed-num-procs=* "
        "fast-stat-sync find-unused-parameters gradient-as-bucket-view min-params-to-wrap=* "
        "no-reshard-after-forward not-fsdp-flatten-parameters",
        "mtdist arranges the exchange between ranks itself"),
    Ignored(_ALL, "empty-cache-freq=* on-cpu-convert-precision",
        "mtdist manages its memory itself"),
]

_LOGGING = [
    Ignored(_TRAIN, "log-format=tqdm", "a terminal gets the live display anyway"),
    Ignored(_TRAIN | _VALIDATE, "log-format=tqdm|none", "the log has the simple format"),
    Ignored(_ALL, "no-progress-bar", "this command has no progress bar"),
    Ignored(_ALL, "log-file=*", "no file is written; pipe the output through tee"),
    Ignored(_ALL, "aim-repo=* aim-run-hash=* azureml-logging",
        "training logs to metrics.jsonl, --tensorboard-logdir and --wandb-project"),
    Ignored(_ALL, "profile reset-logging suppress-crashes", "it controls fairseq's own internals"),
]

_DECODING = [
    Refused(_DECODE, "constraints=?", "there is no constrained search"),
    Refused(_DECODE, "diverse-beam-groups!=-1|0 diversity-rate!=-1|0",
        "there is no diverse beam search; --sampling gives varied output"),
    Refused(_DECODE, "print-alignment=? replace-unk=?", "mtdist does not align words"),
    Refused(_DECODE, "lm-path=*", "no language model can join the search"),
    Refused(_DECODE, "match-source-len", "only --min-len and --max-len-a/-b bound the length"),
    Refused(_DECODE, "eos-token=*", "output starts from </s>, and ends with it"),
    Refused(_DECODE, "retain-dropout", "decoding has no dropout; --sampling gives varied output"),
    Refused(_DECODE, "sentencepiece-enable-sampling", "input is split in the likeliest way"),
    Refused(_GENERATE, "sacrebleu-char-level", "use --sacrebleu-tokenizer char"),
    Refused(_INTERACTIVE, "score-reference", "references need a data-bin, and mtdist generate"),
    Ignored(_INTERACTIVE, "truncate-source", "long lines are always cut"),
    Ignored(_DECODE, "no-repeat-ngram-size=-1", "it is off by default"),
    Ignored(_DECODE,
        "decoding-format=* diverse-beam-strength=* iter-decode-eos-penalty=* lm-weight=* "
        "iter-decode-force-max-iter iter-decode-max-iter=* iter-decode-with-beam=* print-step "
        "iter-decode-with-external-reranker retain-iter-history retain-dropout-modules=*",
        "it tunes a kind of search that is not in use"),
    Ignored(_DECODE, "no-beamable-mm no-early-stop no-seed-provided", "fairseq ignores it too"),
    Ignored(_MODEL,
        "bpe-add-prefix-space bpe-cased bpe-merges=* bpe-vocab=* bpe-vocab-file=* "
        "gpt2-encoder-json=* gpt2-vocab-bpe=* sentencepiece-alpha=* sentencepiece-model-path=*",
        "it tunes a way to split text that is not in use"),
    Ignored(_MODEL,
        "bert-score-lang=* wer-char-level wer-lowercase wer-remove-punct wer-tokenizer=*",
        "it tunes a score that is not in use"),
    Ignored(_MODEL, "eos=* pad=* unk=*", "special symbols have the dictionary's ids"),
]

# fairseq's commands share whole groups of flags, of which each reads only some.
_OF_OTHER_COMMANDS = [
    Ignored(_PREPROCESS, "bpe=* tokenizer=*",
        "as in fairseq, preprocess takes text as it is; --spm-model splits raw text"),
    Ignored(_PREPROCESS,
        "amp bf16 cpu fp16 memory-efficient-bf16 memory-efficient-fp16 model-parallel-size=* "
        "quantization-config-path=* tpu",
        "preprocess runs no model"),
    Ignored(_PREPROCESS | _VALIDATE, "seed=*", "this command has no seed"),
    Ignored(_PREPROCESS | _INFER,
        "all-gather-list-size=* amp-batch-retries=* amp-init-scale=* amp-scale-window=* "
        "criterion=* fp16-init-scale=* fp16-no-flatten-grads fp16-scale-tolerance=* "
        "fp16-scale-window=* log-format=* log-interval=* lr-scheduler=* min-loss-scale=* "
        "optimizer=* tensorboard-logdir=* threshold-loss-scale=* wandb-project=*",
        "it is for training"),
    Ignored(_INFER,
        "adam-betas=* adam-eps=* end-learning-rate=* force-anneal=* fp16-adam-stats lr=* "
        "lr-patience=* lr-period-updates=* lr-shrink=* lr-threshold=* min-lr=* power=* t-mult=* "
        "total-num-update=* use-old-adam warmup-init-lr=* warmup-updates=* weight-decay=* "
        "combine-val combine-valid-subsets curriculum=* disable-validation max-valid-steps=* "
        "nval=* ignore-unused-valid-subsets train-subset=* upsample-primary=* "
        "validate-after-updates=* validate-interval=* validate-interval-updates=*",
        "it is for training"),
    Ignored(_DECODE,
        "best-checkpoint-metric=* continue-once=* finetune-from-model=* keep-best-checkpoints=* "
        "keep-interval-updates=* keep-interval-updates-pattern=* keep-last-epochs=* patience=* "
        "load-checkpoint-on-all-dp-ranks maximize-best-checkpoint-metric no-epoch-checkpoints "
        "no-last-checkpoints no-save no-save-optimizer-state optimizer-overrides=* restore-file=* "
        "reset-dataloader reset-lr-scheduler reset-meters reset-optimizer save-async save-dir=* "
        "save-interval=* save-interval-updates=* write-checkpoints-asynchronously",
        "it is for training"),
    Ignored(_DECODE,
        "batch-size-valid=* max-sentences-valid=* max-tokens-valid=* fixed-validation-seed=* "
        "valid-subset=* eval-bleu eval-bleu-args=* eval-bleu-detok=* eval-bleu-detok-args=* "
        "eval-bleu-print-samples eval-bleu-remove-bpe=? eval-tokenized-bleu ignore-prefix-size=* "
        "label-smoothing=* report-accuracy",
        "it is for validation"),
    Ignored(_INFER,
        "broadcast-buffers bucket-cap-mb=* cpu-offload ddp-backend=* ddp-comm-hook=* "
        "distributed-backend=* distributed-init-method=* distributed-no-spawn distributed-port=* "
        "distributed-num-procs=* distributed-rank=* distributed-world-size=* fast-stat-sync "
        "find-unused-parameters fp32-reduce-scatter gradient-as-bucket-view heartbeat-timeout=* "
        "no-reshard-after-forward not-fsdp-flatten-parameters nprocs-per-node=* use-sharded-state "
        "zero-sharding=*",
        "this command runs in one process"),
    Ignored(_TRAIN | _VALIDATE,
        "bpe=* bpe-codes=* bpe-separator=* moses-no-dash-splits moses-no-escape tokenizer=* "
        "sentencepiece-enable-sampling sentencepiece-model=*",
        "it is for decoding raw text, and checkpoints do not record it"),
    Ignored(_VALIDATE | _INTERACTIVE,
        "max-target-positions=* post-process=? prefix-size=* quiet remove-bpe=? results-path=* "
        "required-batch-size-multiple=* sacrebleu",
        "it is for generate"),
    Ignored(_ALL,
        "gen-subset=* num-shards=* shard-id=* scoring=* sacrebleu-char-level sacrebleu-lowercase "
        "sacrebleu-tokenizer=*",
        "it is for generate"),
]
# fmt: on

RULES: list[Rule] = [
    *(*_MODELS, *_OPTIMIZATION, *_PRECISION, *_DATA, *_CHECKPOINTS, *_DEVICES, *_LOGGING),
    *(*_DECODING, *_OF_OTHER_COMMANDS),
]

# These options have more choices in fairseq than in mtdist. Each maps to advice, if there is any.
FEWER_CHOICES = {
    "task": "It trains one language pair.",
    "optimizer": "With it, set --lr anew: about 5e-4, with --lr-scheduler inverse_sqrt.",
    "criterion": "",
    "lr_scheduler": "",
    "best_checkpoint_metric": "",
    "ddp_backend": "On a slow link, raise --update-freq.",
    "bpe": "Split the input beforehand, and drop the flag.",
    "tokenizer": "Tokenise the input beforehand, and drop the flag.",
    "eval_bleu_detok": "",
    "scoring": "For another score, pass the D lines to its own tool.",
    "sacrebleu_tokenizer": "For another, pass the D lines to the sacrebleu command.",
}

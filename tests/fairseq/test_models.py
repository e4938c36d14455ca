"""Models pass between real fairseq and mtdist, both ways, and decode the same."""

import random
import shlex

import pytest
import subword_nmt
import torch

from mtdist.config.options import to_flag
from mtdist.config.sections.data import DataBinConfig
from mtdist.data.databin.reader import DataBin
from mtdist.errors import DataError
from mtdist.interop.loading import load_checkpoint
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from tests.support.exports import our_best, random_checkpoint, run_export
from tests.support.golden import load_fairseqs, load_golden, read_tokenizer
from tests.support.multilingual import SENTENCES, TARGETS, train_multilingual

SEEDS = range(8)
SEARCH = "--cpu --beam 3 --nbest 3 --max-len-b 12".split()
TRAINING = (
    "--cpu --num-workers 0 --arch transformer_tiny --optimizer adam --lr 0.005 --max-tokens 1000 "
    "--criterion label_smoothed_cross_entropy --label-smoothing 0.1 --disable-validation "
    "--no-epoch-checkpoints"
).split()


def random_options(seed):
    """Over the seeds, each switch is on and off, and each activation and tying occurs."""
    generator = random.Random(seed)
    activations = ["relu", "gelu", "gelu_accurate", "tanh", "linear"]
    tying = ["share_all_embeddings", "share_decoder_input_output_embed", None][seed % 3]
    options = {"activation_fn": activations[seed % 5], **({tying: True} if tying else {})}
    switches = ["layernorm_embedding", "no_scale_embedding"]
    for side in ("encoder", "decoder"):
        width = 24 if tying == "share_all_embeddings" else generator.choice([12, 24, 36])
        options |= {
            f"{side}_embed_dim": width,
            f"{side}_attention_heads": generator.choice([1, 2, 3, 4]),
            f"{side}_ffn_embed_dim": generator.randrange(8, 64),
            f"{side}_layers": generator.randint(1, 3),
        }
        switches += [f"{side}_normalize_before", f"{side}_learned_pos"]
    options |= {switch: True for switch in switches if generator.random() < 0.5}
    return options | ({"no_token_positional_embeddings": True} if seed % 4 == 3 else {})


def as_flags(options):
    pairs = ([to_flag(name)] + ([] if v is True else [v]) for name, v in options.items())
    return [word for pair in pairs for word in pair]


def data_for(options, golden):
    return golden / ("a" if options.get("share_all_embeddings") else "b") / "data-bin"


def hypotheses(output):
    """Text and score, by sentence and then by rank."""
    rows = [line.split("\t") for line in output.splitlines() if line.startswith("H-")]
    rows.sort(key=lambda row: int(row[0].removeprefix("H-")))
    return [text for _, _, text in rows], [float(score) for _, score, _ in rows]


def assert_same_hypotheses(ours, theirs):
    (our_text, our_scores), (their_text, their_scores) = hypotheses(ours), hypotheses(theirs)
    assert len(their_text) == 150
    assert our_text == their_text
    assert our_scores == pytest.approx(their_scores, abs=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_we_decode_fairseqs_model_as_it_does(seed, fairseq, processes, golden):
    options = random_options(seed)
    data = data_for(options, golden)
    fairseq("train", data, *TRAINING, *as_flags(options), "--max-update", 15, "--seed", seed)
    command = ("generate", data, "--path", "checkpoints/checkpoint_last.pt", *SEARCH)
    assert_same_hypotheses(processes.mtdist(*command).finish().stdout, fairseq(*command).stdout)


@pytest.mark.parametrize("seed", [seed + len(SEEDS) for seed in SEEDS])
def test_fairseq_decodes_our_model_as_we_do(seed, fairseq, processes, golden, tmp_path):
    options = random_options(seed)
    data = data_for(options, golden)
    tokenizer = DataBin(DataBinConfig(data=data)).tokenizer
    run_export(random_checkpoint(None, tokenizer, seed, **options), "fairseq", tmp_path / "out")
    ours = processes.mtdist("generate", data, "--path", "out.safetensors", *SEARCH).finish()
    theirs = fairseq("generate", data, "--path", "out/model.pt", *SEARCH)
    assert_same_hypotheses(ours.stdout, theirs.stdout)


def column(output, kind):
    return [line.split("\t")[-1] for line in output.splitlines() if line.startswith(f"{kind}-")]


def run_printed_command(fairseq, printed, lines, **options):
    program, *arguments = shlex.split(printed.replace("\\\n", ""), comments=True)
    text = "".join(f"{line}\n" for line in lines).encode()
    return fairseq(program.removeprefix("fairseq-"), *arguments, stdin=text, **options).stdout


def test_the_printed_command_translates_raw_text(fairseq, golden, tmp_path):
    folder, subwords = golden / "b", golden / "spm.model"
    flags = ("--data", folder / "data-bin", "--spm-model", subwords)
    printed = run_export(folder / "checkpoint_last.pt", "fairseq", tmp_path / "my model", *flags)
    checkpoint = load_checkpoint(tmp_path / "my model" / "model.pt")
    (source, target), text = checkpoint.tokenizer.sides, (golden / "text" / "test.en").read_text()
    best = our_best(checkpoint, source.encode(text.splitlines()[:10]))
    output = run_printed_command(fairseq, printed, text.splitlines()[:10])
    assert column(output, "D") == [target.decode(hypothesis.tokens) for hypothesis in best]


def test_the_printed_command_applies_moses_and_bpe(fairseq, tmp_path):
    (tmp_path / "codes").write_text("c a 9\nca t</w> 5\n")
    words = Dictionary((word, 1) for word in ["cat", "ca@@", "r", "."])
    tokenizer = NativeTokenizer(TextPipeline("en", words), TextPipeline("de", words))
    checkpoint = random_checkpoint(None, tokenizer, max_target_positions=8)
    flags = ("--bpe-codes", tmp_path / "codes", "--tokenizer", "moses")
    printed = run_export(checkpoint, "fairseq", tmp_path / "out", *flags)
    (tmp_path / "lent").mkdir()  # fairseq's environment lacks it
    (tmp_path / "lent" / "subword_nmt").symlink_to(*subword_nmt.__path__)
    output = run_printed_command(fairseq, printed, ["cat car."], env={"PYTHONPATH": "lent"})
    assert column(output, "S") == ["cat ca@@ r ."]


def test_the_printed_code_translates_into_each_language(fairseq, toy_text, tmp_path):
    model = train_multilingual(toy_text)
    code = run_export(model.path, "fairseq", tmp_path / "out")
    call = f"print(ascii([translate({SENTENCES!a}, target) for target in {TARGETS}]))"
    output = fairseq.python("-c", f"{code}\n{call}").stdout
    assert output.splitlines()[-1] == ascii([model.translate(SENTENCES, t) for t in TARGETS])


def test_fairseq_trains_on_from_an_export(fairseq, golden, tmp_path):
    folder = golden / "a"
    run_export(load_golden(folder), "fairseq", tmp_path / "out")
    shape = {"encoder_ffn_embed_dim": 128, "share_all_embeddings": True}
    shape |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    start = ("--finetune-from-model", "out/model.pt", "--lr", 0, "--max-update", 1)
    fairseq("train", folder / "data-bin", *TRAINING, *as_flags(shape), *start)
    found = trained_checkpoint(tmp_path / "checkpoints", folder / "data-bin")
    torch.testing.assert_close(found.weights, load_golden(folder).weights, rtol=0, atol=0)


def trained_checkpoint(save_dir, data):
    return load_fairseqs(save_dir / "checkpoint_last.pt", read_tokenizer(data))


def test_the_three_layouts_of_fp16_optimizer_state(fairseq, golden, tmp_path):
    # The flat layout asks which GPU it is on. On the CPU, a tensor's device has the index None.
    train = (
        "import torch, fairseq_cli.train as t; torch.cuda.current_device = type(None); t.cli_main()"
    )
    data, states = golden / "b" / "data-bin", {}
    layouts = {
        "flat": ["--fp16"],
        "separate": ["--fp16", "--fp16-no-flatten-grads"],
        "efficient": ["--memory-efficient-fp16"],
    }
    for name, flags in layouts.items():
        short = ("--max-update", 1, "--fp16-init-scale", 2, "--max-tokens", 200, "--save-dir", name)
        fairseq.python("-c", train, data, *TRAINING, *flags, *short)
        states[name] = trained_checkpoint(tmp_path / name, data).training
        assert states[name].train_state["loss_scale"] == 2
    expected = states["separate"].optimizer
    assert expected["exp_avg.decoder.layers.1.fc2.weight"].abs().max() > 1e-3
    torch.testing.assert_close(states["flat"].optimizer, expected, rtol=1e-5, atol=1e-12)
    torch.testing.assert_close(states["efficient"].optimizer, expected, rtol=1e-2, atol=1e-6)


HYDRA_CONFIG = """\
# @package _group_
common: {{cpu: true}}
task: {{_name: translation, data: "{data}", source_lang: en, target_lang: de, eval_bleu: true,
  eval_bleu_args: '{{"beam": 1, "max_len_b": 5}}'}}
dataset: {{max_tokens: 1000, num_workers: 0}}
optimization: {{max_update: 10, lr: [0.005]}}
checkpoint: {{save_dir: "{save_dir}", best_checkpoint_metric: bleu}}
criterion: {{_name: cross_entropy}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: fixed}}
model:
  _name: transformer_base
  encoder: {{layers: 1, embed_dim: 24, ffn_embed_dim: 16, attention_heads: 3, learned_pos: true}}
  decoder: {{layers: 2, embed_dim: 16, ffn_embed_dim: 8, attention_heads: 2,
    normalize_before: true, input_dim: 16, output_dim: 16}}
"""
# fairseq has a transformer that hydra can configure, but leaves it to forks to register.
WITH_HYDRAS_MODEL = """\
from fairseq.models import register_model
from fairseq.models.transformer import TransformerConfig, TransformerModelBase

@register_model("transformer_base", dataclass=TransformerConfig)
class Model(TransformerModelBase):
    pass
"""


def test_a_model_that_hydra_configured_and_bleu_validated(fairseq, processes, golden, tmp_path):
    data = golden / "b" / "data-bin"
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / "__init__.py").write_text(WITH_HYDRAS_MODEL)
    (tmp_path / "run.yaml").write_text(HYDRA_CONFIG.format(data=data, save_dir=tmp_path / "run"))
    config = ("--config-dir", tmp_path, "--config-name", "run", f"common.user_dir={tmp_path}/fork")
    fairseq("hydra-train", *config)
    assert trained_checkpoint(tmp_path / "run", data).training.train_state["num_updates"] == 10
    command = ("generate", data, "--path", "run/checkpoint_last.pt", *SEARCH)
    theirs = fairseq(*command, "--user-dir", "fork")
    assert_same_hypotheses(processes.mtdist(*command).finish().stdout, theirs.stdout)


def test_a_config_that_was_saved_as_omegaconfs_objects(fairseq, golden, tmp_path):
    resave = (
        "import sys, torch; from fairseq.checkpoint_utils import load_checkpoint_to_cpu as load; "
        "torch.save(load(sys.argv[1]), 'checkpoint_last.pt')"
    )
    fairseq.python("-c", resave, golden / "a" / "checkpoint_last.pt")
    assert b"omegaconf.dictconfig" in (tmp_path / "checkpoint_last.pt").read_bytes()
    found = trained_checkpoint(tmp_path, golden / "a" / "data-bin")
    expected = load_golden(golden / "a", for_training=True)
    assert found.model_config == expected.model_config
    assert found.training.options == expected.training.options


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--decoder-output-dim 8", "an output layer of another width"),
        ("--cross-self-attention", r"cross\+self-attention"),
        ("--arch lstm", "uses --arch lstm"),
    ],
)
def test_fairseqs_other_models_are_refused_by_name(flags, message, fairseq, golden, tmp_path):
    data = golden / "b" / "data-bin"
    fairseq("train", data, *TRAINING, *flags.split(), "--max-update", 1, "--max-tokens", 100)
    with pytest.raises(DataError, match=message):
        trained_checkpoint(tmp_path / "checkpoints", data)

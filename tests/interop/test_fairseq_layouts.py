"""However fairseq saved a model, the same model is read."""

import argparse
import collections
import shutil
import typing

import numpy as np
import pytest
import torch

from mtdist import load_config
from mtdist.checkpoint.file import write_checkpoint
from mtdist.config.options import build, flatten
from mtdist.config.sections.model import ModelConfig
from mtdist.interop.fairseq.reader import FairseqFile
from mtdist.interop.fairseq.shapes import compute_expected_shapes
from mtdist.interop.loading import load_checkpoint, load_for_training, load_training_options
from tests.support.fairseq_files import Foreign, parameter_names, read_saved, with_2018_names
from tests.support.golden import load_fairseqs, load_golden
from tests.support.models import VOCABULARY, random_model

MOMENTS = ("exp_avg", "exp_avg_sq")


class Case:
    def __init__(self, folder, tmp_path):
        self.saved, self.foreign = read_saved(folder), Foreign()
        self.expected = load_golden(folder, for_training=True)
        self.original = folder / "checkpoint_last.pt"
        self.path = tmp_path / "any name"

    def load(self, **save_options):
        self.foreign.save(self.saved, self.path, **save_options)
        return load_fairseqs(self.path, self.expected.tokenizer)

    def assert_reads_the_same(self, **save_options):
        found = self.load(**save_options)
        assert found.model_config == self.expected.model_config
        torch.testing.assert_close(found.weights, self.expected.weights, rtol=0, atol=0)
        expected = self.expected.training.optimizer
        torch.testing.assert_close(found.training.optimizer, expected, rtol=0, atol=0)
        return found

    def moments(self, kind):
        """Return the moments by fairseq's names, with zeros for the unused parameters."""
        states, model = self.saved["last_optimizer_state"]["state"], self.saved["model"]
        return {
            name: states[index][kind] if index in states else torch.zeros_like(model[name])
            for index, name in enumerate(parameter_names(self.saved))
        }

    def set_optimizer(self, states, **more):
        groups = [{"params": list(states)}]
        self.saved["last_optimizer_state"] = {"state": states, "param_groups": groups, **more}


@pytest.fixture(params=["a", "b"])
def case(request, golden, tmp_path):
    return Case(golden / request.param, tmp_path)


@pytest.fixture
def trained(golden, tmp_path):
    return Case(golden / "a", tmp_path)


def test_the_training_state_has_our_names(trained):
    state, stored = trained.expected.training, trained.moments("exp_avg_sq")
    assert state.train_state == {"epoch": 19, "num_updates": 1200, "loss_scale": None}
    assert FairseqFile(trained.original).read_progress()._asdict() == {
        "lr": pytest.approx(0.00176777, rel=1e-5),
        "num_updates": 1200,
        "epoch": 19,
        "iterations_in_epoch": 30,
        "best": 5.834,
        "loss_scale": None,
    }
    flags = {"adam_betas": [0.9, 0.98], "lr": [0.005], "max_tokens": 1024, "encoder_layers": 2}
    assert flags.items() <= state.options.items()
    assert "save_dir" not in state.options
    assert set(state.optimizer) == {f"{a}.{n}" for a in MOMENTS for n in trained.expected.weights}
    parts = [stored[f"encoder.layers.1.self_attn.{part}_proj.weight"] for part in "qkv"]
    found = state.optimizer["exp_avg_sq.encoder.layers.1.self_attn.qkv_proj.weight"]
    assert torch.equal(found, torch.cat(parts))


def test_a_2018_file(case):
    saved = case.saved
    if case.expected.training.optimizer:
        moments = zip(*(with_2018_names(case.moments(a)).values() for a in MOMENTS), strict=True)
        addresses = range(140_000_900, 0, -8)
        states = zip(addresses, moments, strict=False)
        case.set_optimizer({key: dict(zip(MOMENTS, pair, strict=True)) for key, pair in states})
        del saved["model"]["decoder.output_projection.weight"]
    flags = vars(saved.pop("cfg")["model"])
    for newer in ("task", "activation_dropout", "layernorm_embedding", "no_scale_embedding"):
        del flags[newer]
    flags |= {"relu_dropout": 0.0, "max_sentences": 64, "batch_size": None}
    saved |= {"args": argparse.Namespace(**flags), "model": with_2018_names(saved["model"])}
    kinds = ("AverageMeter", "TimeMeter", "StopwatchMeter")
    meters = {kind: case.foreign(f"fairseq.meters.{kind}", sum=torch.ones(())) for kind in kinds}
    saved["extra_state"] = {"train_meters": meters, "epoch": 3, "batch_offset": None}
    state = case.assert_reads_the_same(_use_new_zipfile_serialization=False).training
    if state.optimizer:
        assert (state.train_state["epoch"], state.options["batch_size"]) == (3, 64)


def test_the_projections_of_0_8_for_unequal_widths(golden, tmp_path):
    case = Case(golden / "b", tmp_path)
    model = case.saved["model"]
    for block in ("decoder.layers.0.encoder_attn", "decoder.layers.1.encoder_attn"):
        model |= {f"{block}.{p}_proj_weight": model.pop(f"{block}.{p}_proj.weight") for p in "qkv"}
        model[f"{block}.in_proj_bias"] = torch.cat(
            [model.pop(f"{block}.{p}_proj.bias") for p in "qkv"]
        )
    case.assert_reads_the_same()


def test_a_config_of_omegaconf_objects(case):
    def node(value, parent=None):
        cache = collections.defaultdict(dict)
        about = {"ref_type": typing.Any, "object_type": dict, "resolver_cache": cache}
        links = {"_parent": parent, "_metadata": case.foreign("omegaconf.base.Metadata", **about)}
        if isinstance(value, dict):
            result = case.foreign("omegaconf.dictconfig.DictConfig", **links)
            result._content = {key: node(item, result) for key, item in value.items()}
        elif isinstance(value, list):
            result = case.foreign("omegaconf.listconfig.ListConfig", **links)
            result._content = [node(item, result) for item in value]
        else:
            result = case.foreign("omegaconf.nodes.AnyNode", _val=value, **links)
        return result

    case.saved["cfg"] = node(case.saved["cfg"])
    assert case.assert_reads_the_same().training.options == case.expected.training.options


def test_a_model_that_hydra_configured(case):
    model = {"_name": "transformer_base", "encoder": {}, "decoder": {}, "quant_noise": {"pq": 0.0}}
    for name, value in flatten(case.expected.model_config).items():
        side, _, rest = name.partition("_")
        if side in ("encoder", "decoder"):
            model[side][rest] = value
        elif name != "arch":
            model[name] = value
    case.saved["cfg"]["model"] = model
    case.assert_reads_the_same()


def test_an_average_whose_tied_matrices_are_copies(case):
    case.saved["model"] = {name: tensor.clone() for name, tensor in case.saved["model"].items()}
    case.assert_reads_the_same()


def test_a_forks_own_preset_and_layerdrop(case):
    vars(case.saved["cfg"]["model"]).update(arch="transformer_4x", encoder_layerdrop=0.2)
    case.assert_reads_the_same()
    assert build(ModelConfig, load_training_options(case.path)) == case.expected.model_config


def test_the_numpy_values_of_eval_bleu(trained):
    trained.saved["extra_state"] |= {"counts": np.arange(4), "best": np.float64(31.25)}
    trained.assert_reads_the_same()
    assert FairseqFile(trained.path).read_progress().best == 31.25


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights(trained, dtype):
    trained.saved["model"] = {name: t.to(dtype) for name, t in trained.saved["model"].items()}
    rounded = {name: t.to(dtype).float() for name, t in trained.expected.weights.items()}
    torch.testing.assert_close(trained.load().weights, rounded, rtol=0, atol=0)


def test_the_flat_optimizer_state_of_fp16(trained):
    flat = {a: torch.cat([t.flatten() for t in trained.moments(a).values()]) for a in MOMENTS}
    scaled = {"exp_avg": flat["exp_avg"] * 4, "exp_avg_scale": 0.25}  # as --fp16-adam-stats does
    trained.set_optimizer({0: flat | scaled}, loss_scale=8.0)
    trained.saved["cfg"]["model"].fp16 = True
    state = trained.assert_reads_the_same().training
    assert (state.train_state["loss_scale"], state.options["precision"]) == (8.0, "fp16")


def test_another_optimizer_leaves_no_optimizer_state(trained):
    trained.saved["cfg"]["model"].optimizer = "nag"
    assert trained.load().training.optimizer == {}


def test_dictionaries_and_subwords_are_found_beside_the_file(golden, tmp_path):
    files = [golden / "b" / "checkpoint_last.pt", *(golden / "b" / "data-bin").glob("dict.*")]
    for file in files:
        shutil.copy(file, tmp_path)
    shutil.copy(golden / "spm.model", tmp_path / "spm.de.model")
    tokenizer = load_checkpoint(tmp_path / "checkpoint_last.pt").tokenizer
    source = tokenizer.source
    assert (source.language, len(source.dictionary), source.subwords) == ("en", 680, None)
    assert tokenizer.to_files()["target.sentencepiece"] == (golden / "spm.model").read_bytes()


def test_our_own_files_load_by_the_same_call(trained):
    write_checkpoint(trained.expected, trained.path)
    assert load_checkpoint(trained.path).tokenizer == trained.expected.tokenizer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"share_all_embeddings": True, "layernorm_embedding": True, "encoder_learned_pos": True},
        {"decoder_embed_dim": 8, "decoder_normalize_before": True, "decoder_layers": 3},
        {"decoder_learned_pos": True, "no_token_positional_embeddings": True},
    ],
)
def test_the_expected_shapes_are_the_models(options):
    model = random_model(**options)
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    assert compute_expected_shapes(model.config, VOCABULARY, VOCABULARY) == shapes


def test_a_run_with_store_ema_goes_on_with_its_average(golden, tmp_path):
    case = Case(golden / "a", tmp_path)
    halved = {name: tensor / 2 for name, tensor in case.saved["model"].items()}
    case.saved["extra_state"]["ema"] = halved
    case.assert_reads_the_same()
    config, expected = load_config(data=".", store_ema=True), case.expected
    found = load_for_training(case.path, config, expected.tokenizer, None, with_optimizer=True)
    for name, weight in expected.weights.items():
        assert torch.equal(found.weights[name], weight / 2)
        assert torch.equal(found.training.optimizer[f"master.{name}"], weight)

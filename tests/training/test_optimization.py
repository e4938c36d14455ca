import copy
import math

import pytest
import torch

from mtdist import ConfigError
from mtdist.cluster.worker.group import Group
from mtdist.config.options import build
from mtdist.config.sections.optimization import OptimizationConfig
from mtdist.model.native.packing import pack_pairs
from mtdist.training.loss_scaler import LossScaler
from mtdist.training.optim.adam import Adam
from mtdist.training.optim.muon import Muon, orthogonalize
from mtdist.training.parallel.gradients import ReplicatedGradients
from mtdist.training.parallel.parameters import ROW_LENGTH, FlatParameters
from mtdist.training.train_state import StepStats, TrainState
from tests.support.models import CPU, LinearModel, random_model, random_sentences
from tests.support.word_model import RARE_WORD, T5_IDS, WordModel


def optimization(**options):
    return build(OptimizationConfig, options)


def test_adam_adds_epsilon_before_the_bias_correction():
    parameters = FlatParameters(LinearModel(4, 4), CPU, torch.float32)
    config = optimization(adam_betas=(0.9, 0.98), adam_eps=0.1, weight_decay=0.3)
    optimizer, weights, mean, square = Adam(parameters, config), parameters.master.clone(), 0, 0
    for step in (1, 2, 3):
        gradient = torch.randn_like(weights)
        optimizer.step([2 * gradient], 0.5, 0.05, steps_taken=step - 1)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.98 * square + 0.02 * gradient**2
        size = 0.05 * math.sqrt(1 - 0.98**step) / (1 - 0.9**step)
        weights = weights * (1 - 0.05 * 0.3) - size * mean / (square.sqrt() + 0.1)
    torch.testing.assert_close(parameters.master, weights)


def test_muon_steps_matrices_as_torchs_does_and_the_rest_as_adam():
    config = optimization(optimizer="muon", weight_decay=0.1)
    ours, plain = (FlatParameters(random_model(), CPU, torch.float32) for _ in range(2))
    before = ours.gather(ours.masters)
    name = "decoder.layers.1.self_attn.qkv_proj.weight"
    matrices = [m.clone() for m in (*before[name].chunk(3), before["encoder.layers.0.fc1.weight"])]
    theirs = torch.optim.Muon(matrices, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    muon, adam = Muon(ours, config, torch.float32), Adam(plain, config)
    for step in range(3):
        gradient = torch.randn_like(ours.master)
        named = ours.split_by_name(gradient)
        for matrix, grad in zip(
            matrices, (*named[name].chunk(3), named["encoder.layers.0.fc1.weight"]), strict=True
        ):
            matrix.grad = grad.clone()
        theirs.step()
        for optimizer in (muon, adam):
            optimizer.step([gradient.clone()], 1, 0.01, step)

    after, by_adam = ours.gather(ours.masters), plain.gather(plain.masters)
    for key, expected in (
        (name, torch.cat(matrices[:3])),
        ("encoder.layers.0.fc1.weight", matrices[3]),
    ):
        # torch orthogonalises in bf16.
        assert (after[key] - expected).norm() < 0.05 * (expected - before[key]).norm()
    for key in (
        "encoder.embed_tokens.weight",
        "decoder.output_projection.weight",
        "decoder.layers.0.fc2.bias",
    ):
        torch.testing.assert_close(after[key], by_adam[key])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_orthogonalise_a_tiny_or_a_huge_gradient(dtype):
    torch.manual_seed(0)
    matrices = torch.randn(2, 96, 32) * torch.tensor([1e-12, 1e6])[:, None, None]
    singular_values = torch.linalg.svdvals(orthogonalize(matrices, dtype).float())
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25


def test_a_diverging_loss_still_has_a_perplexity():
    assert math.isfinite(StepStats(1e9, 1e9, tokens=1).compute_losses(sentence_avg=False)["ppl"])


def test_steps_too_small_for_bf16_add_up_in_the_master_weights():
    model = LinearModel(1, 4)
    torch.nn.init.ones_(model.weight)
    parameters = FlatParameters(model, CPU, torch.bfloat16)
    optimizer = Adam(parameters, optimization())
    for step in range(100):
        optimizer.step([torch.ones_like(parameters.master)], 1, 1e-3, step)
    assert model.weight.dtype == torch.bfloat16
    assert model.weight[:, 0].tolist() == pytest.approx([0.9] * 4, abs=0.004)


class RecordingGroup(Group):
    def __init__(self):
        self.reduced = []

    def start_all_reduce(self, tensor):
        self.reduced.append((tensor.storage_offset(), len(tensor)))
        return super().start_all_reduce(tensor)


def test_buckets_sum_the_gradients_and_leave_during_the_last_backward():
    model, group = random_model(share_all_embeddings=True), RecordingGroup()
    plain = copy.deepcopy(model)
    parameters = FlatParameters(model, CPU, torch.float32)
    gradients = ReplicatedGradients(parameters, group)
    sent_before_the_end = []
    model.encoder.embed_tokens.weight.register_hook(
        lambda _: sent_before_the_end.append(len(group.reduced))
    )
    for seed in (1, 2):
        batch = pack_pairs(*[random_sentences(5, seed)] * 2, CPU)
        gradients.add(model(batch).smoothed, is_last=seed == 2)
        plain(batch).smoothed.backward()
    norm = gradients.sum_over_ranks()

    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(parameters.split_by_name(gradients.total), expected)
    assert norm.item() == pytest.approx(gradients.total.double().norm().item())
    assert sent_before_the_end == [0, len(group.reduced) - 1]
    assert sum(size for _, size in group.reduced) == parameters.size

    busy, group.reduced = group.reduced, []
    gradients.clear()
    assert gradients.sum_over_ranks() == 0
    assert group.reduced == busy, "an idle rank must start the same collectives"


@pytest.mark.parametrize("freezes_the_rest", [False, True])
def test_an_unused_parameter_counts_as_a_zero_gradient(freezes_the_rest):
    model, group = WordModel(T5_IDS), RecordingGroup()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("rare" in name or not freezes_the_rest)
    plain, parameters = copy.deepcopy(model), FlatParameters(model, CPU, torch.float32)
    gradients = ReplicatedGradients(parameters, group)
    for word in (5, RARE_WORD, 6):
        batch = model.make_batch(*[[[word, T5_IDS.eos]]] * 2, CPU)
        gradients.add(model(batch).smoothed, is_last=word == 6)
        if (loss := plain(batch).smoothed).requires_grad:
            loss.backward()
    gradients.sum_over_ranks()
    expected = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
    torch.testing.assert_close(parameters.split_by_name(gradients.total), expected)
    assert sum(size for _, size in group.reduced) == parameters.trainable_size


def test_frozen_weights_have_no_master_gradient_or_moments():
    model = random_model()
    model.freeze(["encoder"])
    parameters = FlatParameters(model, CPU, torch.bfloat16)
    moments = Adam(parameters, optimization()).moments.values()
    vectors = [parameters.masters, ReplicatedGradients(parameters, Group()).totals, *moments]
    size = sum(parameter.numel() for parameter in model.decoder.parameters())
    assert {len(vector) for (vector,) in vectors} == {size + -size % ROW_LENGTH}


def test_gradients_are_gathered_without_waiting_for_the_device():
    meta, model = torch.device("meta"), random_model(dropout=0.1).to("meta")
    parameters = FlatParameters(model, meta, torch.bfloat16)
    gradients = ReplicatedGradients(parameters, Group())
    gradients.add(model(pack_pairs(*[random_sentences(5, 1)] * 2, meta)).smoothed, is_last=True)
    parameters.copy_masters_to_model()
    assert gradients.sum_over_ranks().device == meta


def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_calm_window():
    train_state = TrainState(plan=None)
    config = optimization(fp16_init_scale=8, fp16_scale_window=2, min_loss_scale=2)
    policy, scales = LossScaler(config, "fp16", 1, train_state), []
    for overflows in (False, True, False, False, True):
        policy.record_overflow() if overflows else policy.record_update()
        scales.append(train_state.loss_scale)
    assert scales == [8, 4, 4, 8, 4]
    with pytest.raises(ConfigError, match="diverged"):
        policy.record_overflow()

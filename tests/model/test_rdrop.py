import pytest
import torch
import torch.nn.functional as F

import mtdist.model.loss
from mtdist.model.loss import compute_output_loss
from tests.support.models import CPU, random_model, random_sentences

pytestmark = pytest.mark.usefixtures("every_path")

TOKENS, PADDING, VOCABULARY, SMOOTHING, ALPHA = 75, 42, 50, 0.1, 3.0


def inputs(dtype):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2 * TOKENS + PADDING, 8, generator=generator)
    weight = torch.randn(VOCABULARY, 8, generator=generator) / 2
    target = torch.randint(VOCABULARY, (TOKENS,), generator=generator)
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), target


def by_the_definition(hidden, weight, target):
    copies = (hidden[: 2 * TOKENS] @ weight.T).log_softmax(-1).view(2, TOKENS, -1)
    is_target = F.one_hot(target, VOCABULARY).bool()
    wanted = torch.where(is_target, 1 - SMOOTHING, SMOOTHING / (VOCABULARY - 1))
    both_ways = F.kl_div(copies, copies.flip(0), reduction="sum", log_target=True)
    return (-(wanted * copies).sum() + ALPHA * both_ways / 2) / 2, -(is_target * copies).sum() / 2


@pytest.mark.parametrize("chunk_logits", [1, 2**22], ids=["three chunks", "one chunk"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
)
def test_loss_and_gradients_equal_the_definitions(monkeypatch, chunk_logits, dtype, tolerance):
    monkeypatch.setattr(mtdist.model.loss, "_CPU_CHUNK_LOGITS", chunk_logits)
    *exact, target = inputs(torch.float64)
    *rounded, _ = inputs(dtype)
    expected = by_the_definition(*exact, target)
    found = compute_output_loss(*rounded, target.repeat(2), SMOOTHING, 4.0, ALPHA)
    expected[0].backward()
    found.smoothed.backward()
    assert [x.item() for x in found] == pytest.approx([x.item() for x in expected], rel=tolerance)
    for mine, theirs in zip(rounded, exact, strict=True):
        assert (mine.grad / 4 - theirs.grad).norm() < tolerance * theirs.grad.norm()


@pytest.mark.parametrize("count", [1, 30])
def test_two_copies_of_the_targets_can_share_one_encoder_pass(count):
    sources, targets = (random_sentences(count, seed) for seed in (1, 2))
    outcomes = []
    for copies in (1, 2):
        model = random_model()
        batch = model.make_batch(sources * copies, targets * 2, CPU)
        torch.manual_seed(0)
        batch.decoder_input.tokens.random_(4, 30)  # so that the copies disagree
        loss = model(batch, SMOOTHING, 1, ALPHA).smoothed
        outcomes.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)

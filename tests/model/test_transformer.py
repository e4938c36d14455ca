import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import mtdist.model.cpu.linear
import mtdist.model.loss
from mtdist.errors import DataError
from mtdist.model.factory import build_model
from mtdist.model.native.kv_cache import KVCache
from mtdist.model.native.packing import pack_pairs
from mtdist.text.dictionary import EOS, UNK
from tests.support.models import CPU, random_model, random_sentences
from tests.support.plain_model import PlainModel

pytestmark = pytest.mark.usefixtures("every_path")

PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
LEARNED = {"encoder_learned_pos": True, "decoder_learned_pos": True}
SHAPES = {
    "post-norm": {},
    "pre-norm, all tied": PRE_NORM | {"share_all_embeddings": True},
    "learned, gelu": LEARNED | {"activation_fn": "gelu", "share_decoder_input_output_embed": True},
    "deep products": PRE_NORM | {"decoder_ffn_embed_dim": 1001, "activation_fn": "gelu"},
    "narrow feed-forward": {"decoder_ffn_embed_dim": 3},
    "unlike stacks, odd width": {
        "decoder_embed_dim": 15,
        "decoder_attention_heads": 3,
        "decoder_layers": 1,
        "decoder_normalize_before": True,
        "activation_fn": "gelu_accurate",
    },
    "plain embeddings": {
        "layernorm_embedding": True,
        "no_scale_embedding": True,
        "no_token_positional_embeddings": True,
        "activation_fn": "tanh",
    },
}
SOURCES, TARGETS = random_sentences(30, seed=1), random_sentences(30, seed=2)


def gradients(model):
    return {name: parameter.grad.double() for name, parameter in model.named_parameters()}


def assert_equals_plain_model(model, sources=SOURCES, targets=TARGETS, smoothing=0.1):
    plain = PlainModel(model)
    expected = plain.loss(sources, targets, smoothing)
    found = model(pack_pairs(sources, targets, CPU), smoothing)
    expected[0].backward()
    found.smoothed.backward()
    assert [x.item() for x in found] == pytest.approx([x.item() for x in expected], rel=1e-5)
    wanted = {name: parameter.grad for name, parameter in plain.parameters.items()}
    torch.testing.assert_close(gradients(model), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("shape", SHAPES)
def test_loss_and_gradients_equal_a_plain_padded_model(shape, smoothing):
    assert_equals_plain_model(random_model(**SHAPES[shape]), smoothing=smoothing)


@pytest.mark.parametrize(
    "sentences",
    [[[EOS]], [[5, 6, 7, EOS]] * 16, [[EOS], [*[9] * 70, EOS]]],
    ids=["one token", "no padding", "nearly all padding"],
)
def test_batches_of_extreme_shapes(sentences):
    assert_equals_plain_model(random_model(), sentences, sentences)


def test_a_loss_in_several_chunks(monkeypatch):
    monkeypatch.setattr(mtdist.model.loss, "_CPU_CHUNK_LOGITS", 1)
    assert sum(map(len, TARGETS)) > 2 * mtdist.model.loss.ROW_MULTIPLE
    assert_equals_plain_model(random_model(share_all_embeddings=True))


@pytest.mark.parametrize("use_onednn", [False, True])
def test_either_matrix_library(monkeypatch, use_onednn):
    if use_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(mtdist.model.cpu.linear, "_onednn_beats_mkl", lambda: use_onednn)
    monkeypatch.setattr(mtdist.model.cpu.linear, "_MIN_ONEDNN_PRODUCT", 0)
    assert_equals_plain_model(random_model())


@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_decoding_with_the_cache_equals_reading_whole_sentences(shape):
    model = random_model(**SHAPES[shape]).eval()
    decoder_input = torch.randint(3, 40, (len(SOURCES), 6))
    expected = PlainModel(model).logits(SOURCES, decoder_input.tolist()).log_softmax(-1)
    cache = model.start_decoding(SOURCES)
    found = torch.stack([model.decode_step(tokens, cache) for tokens in decoder_input.T], dim=1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


@torch.inference_mode()
def test_the_cache_follows_hypotheses_that_branch_and_end():
    model, beam = random_model().eval(), 3
    sources = SOURCES[:4]
    cache = model.start_decoding(sources)
    written = torch.full((len(sources), 1), EOS)
    for step in range(30):  # long enough for the KV cache to move several times
        found, live_beams = model.decode_step(written[:, -1], cache), len(written) // len(sources)
        each_source = [ids for ids in sources for _ in range(live_beams)]
        expected = PlainModel(model).logits(each_source, written.tolist())[:, -1].log_softmax(-1)
        torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)

        one_ends = step in (5, 17)
        kept = torch.arange(int(one_ends), len(sources))
        parents = (
            kept[:, None] * live_beams + torch.randint(live_beams, (len(kept), beam))
        ).flatten()
        model.reorder_cache(cache, parents, kept if one_ends else None)
        sources = sources[one_ends:]
        written = torch.cat([written[parents], torch.randint(3, 40, (len(parents), 1))], dim=1)


def test_weights_of_another_shape_are_refused():
    model = random_model()
    weights = model.named_weights() | {"decoder.layers.0.fc2.weight": torch.ones(16, 4)}
    sizes = SimpleNamespace(source_size=40, target_size=40)
    with pytest.raises(DataError, match=r"fc2.weight has the shape \[16, 4\], but its options"):
        build_model(model.config, sizes, weights)


def test_the_kv_cache_holds_shared_tokens_once_and_drops_abandoned_ones():
    kv_cache, beam, steps = KVCache(layers=1, width=2, like=torch.ones(1)), 5, 200
    for _ in range(steps):
        (view,) = kv_cache.advance(beam)
        kv_cache.reorder(torch.zeros(beam, dtype=torch.long))
    assert view.rows.shape == (beam, steps)
    assert len(view.table) < 1.25 * steps


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 4)])
def test_16_bit_gradients_of_a_large_batch_stay_close(dtype, scale):
    # A large batch with few distinct tokens is where sums in 16 bits go wrong.
    sentences = random_sentences(500, seed=3, vocabulary=6)
    batch = pack_pairs(sentences, sentences, CPU)
    exact = random_model(activation_fn="gelu", **LEARNED)
    rounded = copy.deepcopy(exact).to(dtype)
    losses = [exact(batch, 0.1).smoothed, rounded(batch, 0.1, scale).smoothed]
    for loss in losses:
        loss.backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=5e-3)
    for (name, found), wanted in zip(
        gradients(rounded).items(), gradients(exact).values(), strict=True
    ):
        assert (found / scale - wanted).norm() < 0.04 * wanted.norm(), name


def test_the_loss_scale_saves_fp16_gradients_that_would_round_to_zero():
    hidden = torch.ones(64, 4, dtype=torch.float16)
    weight = torch.tensor([[0.0] * 4, [-5.0] * 4], dtype=torch.float16, requires_grad=True)
    target = torch.zeros(64, dtype=torch.long)
    mtdist.model.loss.compute_output_loss(hidden, weight, target, 0.0, 2.0**15).smoothed.backward()
    probability = F.softmax(torch.tensor([0.0, -20.0]), dim=0)[1].item()
    assert weight.grad[1, 0].item() == pytest.approx(64 * probability * 2**15, rel=0.01)


def test_training_makes_nothing_on_the_host_and_never_waits_for_the_device():
    # The meta device has no data to wait for, and refuses to mix with CPU tensors.
    meta = torch.device("meta")
    model = random_model(dropout=0.1, attention_dropout=0.1).to(meta, torch.bfloat16)
    loss = model(pack_pairs(SOURCES, TARGETS, meta), 0.1, 2.0)
    loss.smoothed.backward()
    assert {(p.grad.device, p.grad.dtype) for p in model.parameters()} == {(meta, torch.bfloat16)}


def test_first_weights_have_fairseqs_spread():
    torch.manual_seed(0)
    width = 256
    model = random_model(vocabulary=500, encoder_embed_dim=width)
    attention = model.decoder.layers[0].self_attn
    xavier = width**-0.5
    assert attention.qkv_proj.weight.std().item() == pytest.approx(xavier / 2**0.5, rel=0.02)
    assert attention.out_proj.weight.std().item() == pytest.approx(xavier, rel=0.02)
    for matrix in (model.encoder.embed_tokens.weight, model.decoder.output_projection.weight):
        assert matrix.std().item() == pytest.approx(width**-0.5, rel=0.02)
    assert not model.encoder.embed_tokens.weight[1].any()


def test_word_dropout_hides_its_share_of_the_inputs_and_nothing_else():
    sentences = [[*[7] * 20, EOS]] * 500
    whole, dropped = (pack_pairs(sentences, sentences, CPU) for _ in range(2))
    torch.manual_seed(0)
    dropped.drop_words(0.2)
    assert torch.equal(dropped.target, whole.target)
    for before, after in (
        (whole.source, dropped.source),
        (whole.decoder_input, dropped.decoder_input),
    ):
        changed = before.tokens != after.tokens
        assert changed.sum().item() == pytest.approx(0.2 * 20 * 500, rel=0.05)
        assert (before.tokens[changed] == 7).all()
        assert (after.tokens[changed] == UNK).all()

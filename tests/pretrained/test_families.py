"""These tests compare the ids, losses, gradients and searches of each family with transformers'."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

from mtdist.config.sections.decoding import SearchConfig
from mtdist.decoding.beam_search import beam_search
from mtdist.interop.loading import load_checkpoint
from mtdist.text.tokenizer import LanguagePair
from tests.support.like_a_gpu import META, LikeAGpu
from tests.support.pretrained import FAMILIES, encode_in_transformers

CPU, EN_DE = torch.device("cpu"), LanguagePair("en", "de")
ODD_PAIRS = [("The  dög sees ½ a 猫.", "\uff2ca   kato ✓ ne."), ("A", "a")]

pytestmark = pytest.mark.parametrize("family", FAMILIES)


def encode(tokenizer, pairs):
    sources, targets = zip(*pairs, strict=True)
    return (
        [tokenizer.get_source_prefix(EN_DE) + ids for ids in tokenizer.encode(sources)],
        [tokenizer.get_target_prefix(EN_DE) + ids for ids in tokenizer.encode_targets(targets)],
    )


def pad(sentences, value):
    rows = [torch.tensor(ids) for ids in sentences]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)


def make_inputs(sources, tokenizer):
    mask = pad([[1] * len(ids) for ids in sources], 0)
    return {"input_ids": pad(sources, tokenizer.special_ids.pad), "attention_mask": mask}


def test_ids_equal_those_of_transformers(family, tiny_model, toy_pairs):
    folder, pairs = tiny_model(family), [*toy_pairs[:30], *ODD_PAIRS]
    tokenizer = load_checkpoint(folder).tokenizer
    sources, targets = encode(tokenizer, pairs)
    expected = encode_in_transformers(family, folder, *map(list, zip(*pairs, strict=True)))
    if family == "madlad":  # transformers puts the end of a sentence for each unknown token
        for ids in (*expected["input_ids"], *expected["labels"]):
            ids[:-1] = [tokenizer.special_ids.unk if i == ids[-1] else i for i in ids[:-1]]
    assert (sources, targets) == (expected["input_ids"], expected["labels"])
    assert [tokenizer.decode(ids) for ids in targets[:30]] == [t for _, t in toy_pairs[:30]]


def test_text_that_spells_a_special_token_stays_text(family, tiny_model):
    tokenizer = load_checkpoint(tiny_model(family)).tokenizer
    special = tokenizer.description.special
    (ids,) = tokenizer.encode([" ".join(special) + "".join(special)])
    tokens = {tokenizer.list_tokens("source")[index] for index in ids[:-1]}
    assert tokens & set(special) <= {"<unk>"}


@pytest.mark.parametrize("is_training", [False, True])
def test_loss_and_gradients_equal_those_of_transformers(family, is_training, tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model(family))
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0)
    checkpoint = replace(checkpoint, model_config=replace(checkpoint.model_config, **dropouts))
    ours, tokenizer = checkpoint.build_model().train(is_training), checkpoint.tokenizer
    sources, targets = encode(tokenizer, toy_pairs[:6])
    loss = ours(ours.make_batch(sources, targets, CPU), label_smoothing=0.1)
    loss.smoothed.backward()

    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_model(family))
    labels = pad(targets, -100)
    output = theirs(**make_inputs(sources, tokenizer), labels=labels)
    torch.testing.assert_close(loss.nll / sum(map(len, targets)), output.loss)
    # fairseq spreads the smoothing over the other tokens, and torch over all of them.
    smoothing = 0.1 * tokenizer.target_size / (tokenizer.target_size - 1)
    smoothed = F.cross_entropy(output.logits.mT, labels, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(loss.smoothed, smoothed, rtol=1e-5, atol=0)
    smoothed.backward()
    if family.startswith("marian"):  # the row that starts the decoder must stay zero
        theirs.model.shared.weight.grad[-1] = 0
    found = {name: p.grad for name, p in ours.named_weights().items() if p.requires_grad}
    expected = {
        name: p.grad
        for name, p in theirs.named_parameters()
        if not (family.startswith("marian") and "embed_positions" in name)
    }
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_two_copies_of_the_targets_can_share_one_encoder_pass(family, tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model(family))
    model, (sources, targets) = (
        checkpoint.build_model(),
        encode(checkpoint.tokenizer, toy_pairs[:4]),
    )
    batches = (model.make_batch(sources * copies, targets * 2, CPU) for copies in (1, 2))
    torch.testing.assert_close(*(model(batch, 0.1, 1, 2).smoothed for batch in batches))


@pytest.mark.parametrize("beam", [1, 3])
def test_the_search_finds_and_scores_what_transformers_does(family, beam, tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model(family))
    model, tokenizer = checkpoint.build_model(), checkpoint.tokenizer
    sources, tags = encode(tokenizer, toy_pairs[:4])[0], tokenizer.get_target_prefix(EN_DE)
    search = SearchConfig(beam=beam, min_len=6, max_len_b=6)
    found = [best for best, *_ in beam_search(model, sources, search, tags=tags)]

    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_model(family))
    expected = theirs.generate(
        **make_inputs(sources, tokenizer),
        num_beams=beam,
        min_new_tokens=6 + len(tags),
        max_new_tokens=6 + len(tags),
        forced_bos_token_id=tags[0] if tags else None,
        forced_eos_token_id=None,
        suppress_tokens=[tokenizer.special_ids.pad],
    )[:, 1 + len(tags) :]
    if beam == 1:  # a wider beam also weighs the end of the sentence, which transformers omits here
        assert [best.tokens[:-1] for best in found] == expected.tolist()
    with torch.no_grad():
        scores = model.score_targets(sources, [[*tags, *best.tokens] for best in found])
    searched = torch.tensor([best.log_probabilities for best in found])
    torch.testing.assert_close(searched, scores.view(4, -1)[:, len(tags) :], rtol=0, atol=1e-4)


def test_corrections_of_new_rows_get_the_gradient_of_their_rows(family, tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model(family))
    sources, targets = encode(checkpoint.tokenizer, toy_pairs[:6])
    ids = sorted({sources[0][-2], *targets[0][-3:-1]})
    spec = replace(checkpoint.pretrained, new_rows=tuple(ids))
    rows = {f"new_rows.{name}": torch.randn(len(ids), 32) / 4 for name in spec.token_matrices}
    corrected = replace(checkpoint, pretrained=spec, weights=checkpoint.weights | rows)
    models, losses = [each.build_model() for each in (corrected, corrected.merge())], []
    models[0].freeze(["embeddings"])
    for model in models:
        losses.append(model(model.make_batch(sources, targets, CPU), 0.1, 3.0).smoothed)
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    found, merged = (model.named_weights() for model in models)
    for name in spec.token_matrices:
        expected = merged[name].grad[ids]
        torch.testing.assert_close(found[f"new_rows.{name}"].grad, expected, rtol=1e-3, atol=1e-3)


def test_the_search_waits_for_a_gpu_once_in_eight_steps(family, tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model(family))
    sources, _ = encode(checkpoint.tokenizer, toy_pairs[:3])
    model = checkpoint.build_model().to(META)
    with LikeAGpu() as gpu:
        beam_search(model, sources, SearchConfig(beam=2, max_len_b=7))
    assert gpu.waits == 1

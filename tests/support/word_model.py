"""This module holds a tiny model that has nothing in common with the native transformer.

It translates word by word from padded batches, has T5's special ids, and has one parameter that
only some batches use. Its corpus and its tokenizer are in memory.
"""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from mtdist.data.corpus import ParallelCorpus, Sentences
from mtdist.model.loss import compute_output_loss
from mtdist.model.protocol import TranslationModel
from mtdist.text.tokenizer import SpecialIds

T5_IDS = SpecialIds(bos=0, pad=0, eos=1, unk=2)
FIRST_WORD, VOCABULARY, WIDTH = 4, 16, 24
RARE_WORD = VOCABULARY - 1


class WordTokenizer:
    source_size = target_size = VOCABULARY

    def __init__(self, special_ids=T5_IDS):
        self.special_ids = special_ids

    def with_options(self, config):
        return self

    def decode(self, ids, *, unknown="<unk>"):
        return " ".join(f"w{token}" for token in ids if token != self.special_ids.eos)


class _ListedSentences(Sentences):
    def __init__(self, sentences):
        self._sentences, self.checksum = sentences, 0
        self.lengths = np.array([*map(len, sentences)], np.int32)

    def __getitem__(self, index):
        return np.array(self._sentences[index])


def make_corpus(size, eos, seed=0):
    """Return pairs in which each word has one translation. Only pair 0 has the rare word."""
    generator, words = random.Random(seed), range(FIRST_WORD, RARE_WORD)
    sources = [generator.choices(words, k=generator.randint(4, 9)) for _ in range(size)]
    sources[0].append(RARE_WORD)
    targets = [[FIRST_WORD + RARE_WORD - word for word in source] for source in sources]
    sides = (_ListedSentences([[*ids, eos] for ids in side]) for side in (sources, targets))
    return ParallelCorpus("words", *sides)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.rare_shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x, has_rare_word):
        return x + self.mix(x + self.rare_shift if has_rare_word else x).tanh()


@dataclass
class _Cache:
    sources: torch.Tensor
    position: int = 0


class WordModel(TranslationModel):
    max_source_positions = max_target_positions = 20

    def __init__(self, special_ids):
        super().__init__()
        self.special_ids, self.decoder_start_id = special_ids, special_ids.pad
        self.source_words, self.target_words = (nn.Embedding(VOCABULARY, WIDTH) for _ in range(2))
        self.blocks = nn.ModuleList(_Block() for _ in range(2))
        self.rare_scale = nn.Parameter(torch.ones(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def make_batch(self, sources, targets, device, word_dropout=0.0):
        return self._pad(sources).to(device), self._pad(targets).to(device)

    def forward(self, batch, label_smoothing=0.0, gradient_scale=1.0, rdrop_alpha=0.0):
        hidden, labels = self._read_targets(*batch)
        return compute_output_loss(
            hidden, self.head.weight, labels, label_smoothing, gradient_scale
        )

    def layers(self):
        return list(self.blocks)

    def list_dynamic_dimensions(self, x, has_rare_word):
        return [(x, 0)]

    def parts(self):
        embeddings = [self.source_words, self.target_words, self.head]
        return {"embeddings": embeddings, "encoder": [self.source_words], "decoder": [self.blocks]}

    def start_decoding(self, sources):
        return _Cache(F.pad(self._pad(sources), (0, self.max_target_positions)))

    def decode_step(self, tokens, cache):
        assert cache.position or (tokens == self.decoder_start_id).all()
        words = cache.sources[:, cache.position]
        cache.position += 1
        return self.head(self._read(words, tokens)).float().log_softmax(-1)

    def reorder_cache(self, cache, hypotheses, sentences):
        cache.sources = cache.sources[hypotheses]

    def score_targets(self, sources, targets):
        hidden, labels = self._read_targets(*self.make_batch(sources, targets, self.device))
        return -F.cross_entropy(self.head(hidden), labels, reduction="none")

    def _pad(self, sentences):
        rows = [torch.as_tensor(ids) for ids in sentences]
        return pad_sequence(rows, batch_first=True, padding_value=self.special_ids.pad)

    def _read_targets(self, sources, targets):
        decoder_input = F.pad(targets[:, :-1], (1, 0), value=self.decoder_start_id)
        is_token = targets != self.special_ids.pad
        return self._read(sources[is_token], decoder_input[is_token]), targets[is_token]

    def _read(self, source_words, target_words):
        has_rare_word = bool((source_words == RARE_WORD).any())
        x = self.source_words(source_words) + 0.1 * self.target_words(target_words)
        for block in self.blocks:
            x = block(x, has_rare_word)
        return x * self.rare_scale if has_rare_word else x


def build_word_model(config, tokenizer, weights=None, pretrained=None):
    """Stand in for `build_model`."""
    model = WordModel(tokenizer.special_ids)
    if weights is not None:
        model.load_state_dict(weights)
    return model

"""Loss and BLEU on a validation split. The ranks share the work; the result is the same for any."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mtdist.cluster.group import Group
from mtdist.config.train import TrainConfig
from mtdist.data.data_bin import ParallelCorpus
from mtdist.data.indexed import Indices
from mtdist.decoding.beam_search import beam_search
from mtdist.decoding.scoring import (
    UNKNOWN_IN_HYPOTHESIS,
    UNKNOWN_IN_REFERENCE,
    BleuScorer,
    moses_detokenizer,
    why_not_comparable,
)
from mtdist.model.packing import pack_pairs
from mtdist.model.transformer import Transformer
from mtdist.training.inputs import TrainingData
from mtdist.training.progress import Totals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationResult:
    totals: Totals
    bleu: float | None


class Validator:
    def __init__(
        self,
        model: Transformer,
        data: TrainingData,
        config: TrainConfig,
        group: Group,
        heartbeat: Callable[[], None],
    ) -> None:
        self._model, self._data, self._group, self._heartbeat = model, data, group, heartbeat
        self._config, self._smoothing = config.validation, config.optimization.label_smoothing
        self._scorer, self._detokenize = None, None
        self._caveats: set[str] = set()
        if self._config.eval_bleu:
            language = data.vocabularies.target.language
            self._scorer = BleuScorer(language, tokenized=self._config.eval_tokenized_bleu)
            if self._config.eval_bleu_detok == "moses":
                self._detokenize = moses_detokenizer(language)

    def validate(self, corpus: ParallelCorpus) -> ValidationResult:
        started, group = time.perf_counter(), self._group
        batches = self._data.validation_batches(corpus)
        self._model.eval()
        mine = [self._evaluate(corpus, pairs) for pairs in batches[group.rank :: group.world_size]]
        self._model.train()
        by_rank = group.all_gather_list(mine)
        # Back in the batches' order, so that the sums round alike for any number of ranks.
        results = [
            by_rank[i % group.world_size][i // group.world_size] for i in range(len(batches))
        ]
        totals = sum((Totals(*sums, batches=1) for sums, _ in results), Totals())  # type: ignore[misc]
        bleu = self._bleu([pair for _, texts in results for pair in texts])
        totals.seconds = time.perf_counter() - started
        return ValidationResult(totals, bleu)

    @torch.inference_mode()
    def _evaluate(
        self, corpus: ParallelCorpus, pairs: Indices
    ) -> tuple[list[float], list[list[str]]]:
        """A batch's sums, and each of its hypotheses with the reference."""
        sources, targets = corpus.take(pairs)
        batch = pack_pairs(sources, targets, self._model.device)
        losses = torch.stack(self._model(batch, self._smoothing)).tolist()
        texts = []
        if self._scorer:
            found = beam_search(self._model, sources, self._config.search)
            for (best, *_), target in zip(found, targets, strict=True):
                hypothesis = self._text(best.tokens, UNKNOWN_IN_HYPOTHESIS)
                texts.append([hypothesis, self._text(target.tolist(), UNKNOWN_IN_REFERENCE)])
        self._heartbeat()
        return [*losses, len(batch.target), len(pairs)], texts

    def _text(self, ids: list[int], unknown: str) -> str:
        text = self._data.vocabularies.target.as_text(
            ids, self._config.eval_bleu_remove_bpe, unknown
        )
        return self._detokenize(text) if self._detokenize else text

    def _bleu(self, texts: list[list[str]]) -> float | None:
        if self._scorer is None:
            return None
        hypotheses, references = zip(*texts, strict=True)
        if self._config.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", references[0])
        caveat = why_not_comparable(references, "--eval-bleu-remove-bpe")
        if caveat and caveat not in self._caveats:
            self._caveats.add(caveat)
            logger.warning(caveat)
        return self._scorer.score(hypotheses, references).score

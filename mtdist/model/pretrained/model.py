"""This module holds what all transformers networks share: their weights and their output step."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mtdist.config.sections.model import ModelConfig
from mtdist.model.cpu.embedding import look_up_rows
from mtdist.model.cpu.linear import matmul
from mtdist.model.cross_entropy import Loss, normalize_logits
from mtdist.model.loss import ROW_MULTIPLE, RowCorrections, compute_output_loss, score_labels
from mtdist.model.pretrained.kernels import ATTENTION, get_embedding_scale
from mtdist.model.pretrained.network import build_network, list_layers, to_stored_name
from mtdist.model.pretrained.spec import NEW_ROWS_PREFIX, OUTPUT_BIAS, PretrainedSpec
from mtdist.model.protocol import IdLists, Sources, TranslationModel
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer


class PretrainedModel(TranslationModel):
    """This model runs transformers' layers, and then mtdist's own output step.

    A subclass makes batches, which hold the labels as `target`, and runs the layers on them.
    """

    is_pretrained = True
    attention: ClassVar[str] = ATTENTION
    """The name of the function by which the network attends."""

    def __init__(
        self,
        spec: PretrainedSpec,
        options: ModelConfig,
        tokenizer: PretrainedTokenizer,
        weights: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        architecture = tokenizer.family.architecture
        self.network = build_network(spec, architecture, self.attention, options, weights)
        self.special_ids, self._spec = tokenizer.special_ids, spec
        self.max_source_positions = options.max_source_positions
        self.max_target_positions = options.max_target_positions
        ids = tokenizer.vocabulary.ids["source"]
        self._undroppable = [ids[token] for token in tokenizer.description.special]
        self.new_rows = nn.ParameterList()
        if spec.new_rows:
            self._add_corrections(weights)
        self._set_up(tokenizer)

    def named_weights(self) -> dict[str, nn.Parameter]:
        named = {to_stored_name(name): p for name, p in self.network.named_parameters()}
        named = {self._spec.ties.get(name, name): p for name, p in named.items()}
        corrections = zip(self._spec.token_matrices, self.new_rows, strict=False)
        return {NEW_ROWS_PREFIX + name: p for name, p in corrections} | named

    def forward(
        self,
        batch: Any,
        label_smoothing: float = 0.0,
        gradient_scale: float = 1.0,
        rdrop_alpha: float = 0.0,
    ) -> Loss:
        hidden, weight = self._compute_hidden(batch), self._get_output_weight(batch)
        settings = label_smoothing, gradient_scale, rdrop_alpha
        return compute_output_loss(
            hidden, weight, batch.target, *settings, bias=self._bias, corrections=self._corrections
        )

    def layers(self) -> list[nn.Module]:
        return list_layers(self.network)

    def score_targets(self, sources: Sources, targets: IdLists) -> Tensor:
        batch = self.make_batch(sources, targets, self.device)
        return score_labels(self._predict, self._compute_hidden(batch), batch.target)

    @abstractmethod
    def _set_up(self, tokenizer: PretrainedTokenizer) -> None:
        """Finish building the model. This must set `decoder_start_id`."""

    @abstractmethod
    def _compute_hidden(self, batch: Any) -> Tensor:
        """Return the network's output for each target token, as [rows, width]."""

    def _get_output_weight(self, batch: Any) -> Tensor:
        weight: Tensor = self._head.weight
        return weight

    @property
    def _head(self) -> Any:
        return self.network.get_output_embeddings()

    @property
    def _bias(self) -> Tensor | None:
        bias: Tensor | None = getattr(self.network, OUTPUT_BIAS, None)
        return None if bias is None else bias[0]

    @property
    def _corrections(self) -> RowCorrections | None:
        if not self.new_rows:
            return None
        return RowCorrections(self._new_ids, self.new_rows[self._head_correction])

    @property
    def _new_ids(self) -> Tensor:
        return torch.tensor(self._spec.new_rows).to(self.device, non_blocking=True)

    def _predict(self, hidden: Tensor) -> Tensor:
        """Return the log probabilities of the next token, as [rows, vocabulary] in fp32."""
        logits = matmul(hidden, self._head.weight.T)
        if (bias := self._bias) is not None:
            logits += bias
        if corrections := self._corrections:
            logits[:, corrections.ids] += hidden @ corrections.rows.T
        return normalize_logits(logits)

    def _drop_words(self, tokens: Tensor, probability: float) -> None:
        """Replace random tokens by the unknown one, in place. Special tokens stay."""
        if probability:
            is_drawn = torch.rand(tokens.shape, device=tokens.device) < probability
            is_word = ~torch.isin(tokens, tokens.new_tensor(self._undroppable))
            tokens.masked_fill_(is_drawn & is_word, self.special_ids.unk)

    def _add_corrections(self, weights: Mapping[str, Tensor]) -> None:
        matrices = list(self._spec.token_matrices)
        for name in matrices:
            zeros = torch.zeros(len(self._spec.new_rows), weights[name].size(1))
            self.new_rows.append(nn.Parameter(weights.get(NEW_ROWS_PREFIX + name, zeros)))
        for path, module in self.network.named_modules():
            stored = self._spec.ties.get(f"{path}.weight", f"{path}.weight")
            if module is self._head:
                self._head_correction = matrices.index(stored)
            elif stored in matrices:
                module.register_forward_hook(partial(self._correct, matrices.index(stored)))

    def _correct(self, index: int, module: nn.Module, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        """Add the corrections of any new tokens to their embeddings."""
        ids, new_ids = inputs[0], self._new_ids
        places = torch.searchsorted(new_ids, ids.contiguous()).clamp_(max=len(new_ids) - 1)
        scale = (new_ids[places] == ids)[..., None] * get_embedding_scale(module)
        return x + look_up_rows(self.new_rows[index], places) * scale.to(x.dtype)


def pad_sentences(sentences: IdLists, pad: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sentences as one matrix, and the mask of their own tokens."""
    lengths = np.array([len(ids) for ids in sentences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full(mask.shape, pad)
    padded[mask] = np.concatenate(sentences)
    return padded, mask


def pad_rows(indices: np.ndarray) -> np.ndarray:
    """Add indices of no meaning, up to the multiple of rows that the loss computes in."""
    return np.pad(indices, (0, -len(indices) % ROW_MULTIPLE))

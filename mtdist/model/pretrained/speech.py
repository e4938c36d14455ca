"""This module presents Whisper as a `TranslationModel` whose sources are clips."""

from collections.abc import Sequence
from functools import cache
from types import MethodType
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from mtdist.audio.clips import MAX_SECONDS, Clip
from mtdist.audio.decoding import SAMPLE_RATE
from mtdist.model.device import move_arrays
from mtdist.model.pretrained.encoder_decoder import DecoderCache, EncoderDecoderModel
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer

_WINDOW_SAMPLES, _HOP_SAMPLES = 400, 160
_DYNAMIC_RANGE = 8  # in powers of ten below a clip's loudest point


class SpeechModel(EncoderDecoderModel):
    """This model encodes the spectrogram of each clip, which is padded with silence."""

    def decode_step(self, tokens: Tensor, cache: DecoderCache) -> Tensor:
        (banned,) = move_arrays(tokens.device, self._banned_ids)
        return super().decode_step(tokens, cache).index_fill_(1, banned, -torch.inf)

    def _set_up(self, tokenizer: PretrainedTokenizer) -> None:
        super()._set_up(tokenizer)
        self._banned_ids = np.array(self._spec.list_banned_ids(tokenizer))
        for layer in self._decoder.layers:
            layer.encoder_attn.forward = MethodType(_attend_to_clip, layer.encoder_attn)

    def _load_sources(
        self, sources: Sequence[Clip], device: torch.device, word_dropout: float = 0.0
    ) -> tuple[Tensor, None]:
        waves = np.zeros((len(sources), MAX_SECONDS * SAMPLE_RATE), np.float32)
        for wave, clip in zip(waves, sources, strict=True):
            samples = clip.read()
            wave[: len(samples)] = samples
        filters = _make_mel_filters(self.network.config.num_mel_bins)
        return compute_log_mel(*move_arrays(device, waves, filters)), None

    def _encode(self, source: Tensor, mask: Tensor | None) -> Tensor:
        features = source.to(self._encoder.conv1.weight.dtype)
        encoded: Tensor = self._encoder(features).last_hidden_state
        return encoded

    def _make_decoder_mask(self, ids: Tensor, cache: Any) -> Tensor | None:
        if cache is not None:
            return super()._make_decoder_mask(ids, cache)
        # Without a mask, Whisper's decoder waits for the device to see if the batch is packed.
        return ids.new_ones(1, 1, ids.size(1), ids.size(1), dtype=torch.bool).tril_()


def _attend_to_clip(
    module: Any, x: Tensor, key_value_states: Tensor, cache: Any = None, **options: Any
) -> Any:
    """Compute Whisper's cross-attention, without keys and values if there are few queries.

    A clip has far more positions than its text. So it is cheaper to apply the keys' matrix to the
    queries, and the values' matrix to the weighted sums, than to apply both to every position.
    """
    has_adapters, heads = type(module.k_proj) is not nn.Linear, module.num_heads
    if cache is not None or has_adapters or module.dropout or x.size(1) > module.head_dim:
        return type(module).forward(module, x, key_value_states, cache, **options)
    key_matrix, value_matrix = (
        projection.weight.unflatten(0, (heads, -1)) for projection in (module.k_proj, module.v_proj)
    )
    queries = (module.q_proj(x) * module.scaling).unflatten(2, (heads, -1))
    probes = torch.einsum("bthe,hew->bthw", queries, key_matrix).flatten(1, 2)
    sums = (probes @ key_value_states.mT).softmax(-1) @ key_value_states
    context = torch.einsum("bthw,hew->bthe", sums.unflatten(1, (-1, heads)), value_matrix)
    return module.out_proj(context.flatten(2) + module.v_proj.bias), None


def compute_log_mel(waves: Tensor, filters: Tensor) -> Tensor:
    """Return Whisper's features, as [clips, bins, frames]. transformers' own go through numpy."""
    window = torch.hann_window(_WINDOW_SAMPLES, device=waves.device)
    spectra = torch.stft(waves, _WINDOW_SAMPLES, _HOP_SAMPLES, window=window, return_complex=True)
    power = spectra.real.square() + spectra.imag.square()
    levels = (filters @ power[..., :-1]).clamp_(min=1e-10).log10_()
    return levels.clamp_(min=levels.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE).div_(4).add_(1)


@cache
def _make_mel_filters(bins: int) -> np.ndarray:
    filters: np.ndarray = transformers.WhisperFeatureExtractor(feature_size=bins).mel_filters
    return np.ascontiguousarray(filters.T, np.float32)

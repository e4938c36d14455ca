"""This module is the one place that turns a model's options into a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtdist.config.sections.model import ModelConfig
from mtdist.errors import DataError
from mtdist.model.native.transformer import Transformer
from mtdist.model.pretrained.spec import PretrainedSpec, require_library
from mtdist.model.protocol import TranslationModel
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.tokenizer import Tokenizer


def build_model(
    config: ModelConfig,
    tokenizer: Tokenizer,
    weights: Mapping[str, Tensor] | None = None,
    pretrained: PretrainedSpec | None = None,
) -> TranslationModel:
    """Build a model with random weights, in training mode.

    Given `weights` by name, the model uses those tensors without copying them, and is in
    evaluation mode. A `pretrained` model must be given its weights.
    """
    if pretrained:
        assert weights
        assert isinstance(tokenizer, PretrainedTokenizer)
        return _build_pretrained(pretrained, config, tokenizer, weights).eval()
    if weights is None:
        return Transformer(config, tokenizer.source_size, tokenizer.target_size)
    with _SkipInitialization():
        model = build_model(config, tokenizer)
    for name, parameter in model.named_weights().items():
        if weights[name].shape != parameter.shape:  # which the C++ kernels would not notice
            raise DataError(
                f"The model is damaged: {name} has the shape {list(weights[name].shape)}, but its "
                f"options give {list(parameter.shape)}."
            )
        parameter.data = weights[name]
    return model.eval()


def _build_pretrained(
    spec: PretrainedSpec,
    config: ModelConfig,
    tokenizer: PretrainedTokenizer,
    weights: Mapping[str, Tensor],
) -> TranslationModel:
    require_library("transformers")  # an extra, and a slow import
    from mtdist.model.pretrained.decoder_only import DecoderOnlyModel
    from mtdist.model.pretrained.encoder_decoder import EncoderDecoderModel
    from mtdist.model.pretrained.speech import SpeechModel

    match tokenizer.family.architecture:
        case "encoder-decoder":
            return EncoderDecoderModel(spec, config, tokenizer, weights)
        case "decoder-only":
            return DecoderOnlyModel(spec, config, tokenizer, weights)
        case "speech":
            return SpeechModel(spec, config, tokenizer, weights)


class _SkipInitialization(torch.overrides.TorchFunctionMode):
    """In this mode no random weights are drawn, so new modules leave their memory untouched."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)

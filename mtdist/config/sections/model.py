"""These options set the shape of the native transformer, and adapt a pretrained one."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from mtdist.config.options import Flag, flatten, section, to_flag
from mtdist.config.value_types import Probability
from mtdist.errors import ConfigError

Layers = Annotated[int, Field(gt=0, le=1000)]
Width = Annotated[int, Field(ge=4)]
Positions = Annotated[int, Field(ge=2, le=2**20)]

LORA_NEEDS_PRETRAINED = (
    "--lora-rank is for a pretrained model. Name a Hugging Face folder, or a model on the hub, "
    "with --finetune-from-model."
)

_NON_SHAPE_OPTIONS = {"arch", "dropout", "attention_dropout", "activation_dropout"}


@dataclass(frozen=True)
class StackShape:
    """A `StackShape` holds the sizes and the layout of the encoder or of the decoder."""

    layers: int
    width: int
    ffn_width: int
    heads: int
    pre_norm: bool
    learned_positions: bool
    max_positions: int


@section
class ModelConfig:
    """Model."""

    arch: Annotated[str, Flag(aliases=("-a",))] = "transformer"
    """A named model size from fairseq, which sets the defaults of the other flags under this
    heading."""
    encoder_layers: Layers = 6
    """Layers in the encoder, up to 1000."""
    encoder_embed_dim: Width = 512
    """Width of the encoder."""
    encoder_ffn_embed_dim: PositiveInt = 2048
    """Width of the encoder's feed-forward blocks."""
    encoder_attention_heads: PositiveInt = 8
    """Attention heads in the encoder."""
    encoder_normalize_before: bool = False
    """Put the encoder's layer norms before each block (pre-norm), not after."""
    encoder_learned_pos: bool = False
    """Learn the encoder's position embeddings instead of using sinusoids."""
    decoder_layers: Layers = 6
    """Layers in the decoder, up to 1000."""
    decoder_embed_dim: Width = 512
    """Width of the decoder. Default: the encoder's, unless the preset sets it."""
    decoder_ffn_embed_dim: PositiveInt = 2048
    """Width of the decoder's feed-forward blocks. Default: the encoder's, unless the preset sets
    it."""
    decoder_attention_heads: PositiveInt = 8
    """Attention heads in the decoder."""
    decoder_normalize_before: bool = False
    """Put the decoder's layer norms before each block (pre-norm), not after."""
    decoder_learned_pos: bool = False
    """Learn the decoder's position embeddings instead of using sinusoids."""
    activation_fn: Literal["relu", "gelu", "gelu_accurate", "gelu_fast", "tanh", "linear"] = "relu"
    """The feed-forward activation; gelu_accurate and gelu_fast are gelu's tanh form."""
    dropout: Probability = 0.1
    """Dropout on the embeddings and on each block's output."""
    attention_dropout: Probability = 0.0
    """Dropout on attention weights."""
    activation_dropout: Annotated[Probability, Flag(aliases=("--relu-dropout",))] = 0.0
    """Dropout after the feed-forward activation."""
    share_decoder_input_output_embed: bool = False
    """Tie the decoder's embeddings to the output layer."""
    share_all_embeddings: bool = False
    """Tie both embeddings and the output layer. It needs a data-bin made with
    --joined-dictionary."""
    layernorm_embedding: bool = False
    """Add a layer norm after the embeddings."""
    no_scale_embedding: bool = False
    """Do not multiply token embeddings by the square root of the width."""
    no_token_positional_embeddings: bool = False
    """Add no position embeddings."""
    max_source_positions: Positions = 1024
    """The longest source sentence, in tokens. Training leaves out pairs with a longer one."""
    max_target_positions: Positions = 1024
    """The longest target sentence, in tokens. Training leaves out pairs with a longer one."""
    lora_rank: Annotated[int, Field(ge=0, le=1024)] = 0
    """Train only LoRA adapters of this rank, such as 16, and keep the pretrained model frozen. It
    needs far less memory and traffic. 0 trains the model itself."""

    def __post_init__(self) -> None:
        for side, shape in (("encoder", self.encoder), ("decoder", self.decoder)):
            if shape.width % shape.heads:
                raise ConfigError(
                    f"--{side}-embed-dim {shape.width} cannot be split among "
                    f"--{side}-attention-heads {shape.heads}. Make it a multiple of the heads."
                )
        if self.share_all_embeddings and self.encoder_embed_dim != self.decoder_embed_dim:
            raise ConfigError(
                f"--share-all-embeddings needs one width, but --encoder-embed-dim is "
                f"{self.encoder_embed_dim} and --decoder-embed-dim is {self.decoder_embed_dim}."
            )

    def count_matrix_weights(self, source_size: int, target_size: int) -> int:
        """Count the parameters, except biases and norms, without building the model."""
        encoder, decoder = self.encoder, self.decoder
        # Start with the decoder's attention to the source.
        count = decoder.layers * 2 * decoder.width * (decoder.width + encoder.width)
        for stack in (encoder, decoder):
            count += stack.layers * stack.width * (4 * stack.width + 2 * stack.ffn_width)
            if stack.learned_positions and not self.no_token_positional_embeddings:
                count += stack.max_positions * stack.width
        count += source_size * encoder.width
        if not self.share_all_embeddings:
            count += target_size * decoder.width * (2 - self.share_decoder_input_output_embed)
        return count

    def list_shape_differences(self, other: "ModelConfig") -> list[str]:
        """Describe each option that keeps this model's weights from fitting `other`."""
        mine, theirs = flatten(self), flatten(other)
        ignored = set(_NON_SHAPE_OPTIONS)
        for side, stack in (("source", self.encoder), ("target", self.decoder)):
            if not stack.learned_positions:  # sinusoids exist for any length
                ignored.add(f"max_{side}_positions")
        if self.share_all_embeddings:
            ignored.add("share_decoder_input_output_embed")
        return [
            f"{to_flag(name)} was {mine[name]} and is {theirs[name]}"
            for name in mine
            if name not in ignored and mine[name] != theirs[name]
        ]

    @property
    def encoder(self) -> StackShape:
        return self._get_stack_shape("encoder", self.max_source_positions)

    @property
    def decoder(self) -> StackShape:
        return self._get_stack_shape("decoder", self.max_target_positions)

    def _get_stack_shape(self, side: str, max_positions: int) -> StackShape:
        return StackShape(
            layers=getattr(self, f"{side}_layers"),
            width=getattr(self, f"{side}_embed_dim"),
            ffn_width=getattr(self, f"{side}_ffn_embed_dim"),
            heads=getattr(self, f"{side}_attention_heads"),
            pre_norm=getattr(self, f"{side}_normalize_before"),
            learned_positions=getattr(self, f"{side}_learned_pos"),
            max_positions=max_positions,
        )

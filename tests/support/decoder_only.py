"""This module makes tiny random decoder-only models, with several kinds of tokenizer and chat."""

import json
from typing import NamedTuple

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_WORDS = "Translate this English text into German. Write only the translation. French: user"


class Kind(NamedTuple):
    """A kind says how a tiny model differs from the others."""

    model_type: str
    is_byte_level: bool
    turns: tuple[str, str, str, str] | None
    """The text before a request, after it, before an answer, and after it."""
    roles: dict[str, str]
    config: dict[str, object]


_CHAT = ("<|start|>user\n", "<|end|>\n", "<|start|>model\n", "<|end|>\n")
_ENDS_TURN, _LLAMA2 = {"eos": "<|end|>", "pad": "<|end|>"}, {"bos": "<s>", "unk": "<unk>"}
_UNTIED = {"tie_word_embeddings": False}  # a tied random model would only repeat its last token
KINDS = {
    "llama": Kind("llama", True, _CHAT, _ENDS_TURN, {"tie_word_embeddings": True}),
    "plain": Kind("llama", False, None, _LLAMA2, {}),
    "mistral": Kind("mistral", False, ("<s>[INST] ", " [/INST]", "", "</s>"), _LLAMA2, {}),
    "qwen2": Kind("qwen2", True, _CHAT, {}, {}),
    "qwen3": Kind("qwen3", True, (*_CHAT[:2], _CHAT[2] + "<think>\n\n", _CHAT[3]), {}, {}),
    "gemma": Kind("gemma", False, _CHAT, _LLAMA2, {}),
    "gemma3": Kind("gemma3_text", False, _CHAT, _LLAMA2, {"sliding_window": 400} | _UNTIED),
}


def write_tiny_decoder(name, folder, text):
    """Write the model into `folder`. Its subwords are learned from the folder `text`."""
    kind = KINDS[name]
    lines = [line for side in ("en", "xx") for line in (text / f"train.{side}").open()]
    roles = {f"{role}_token": token for role, token in ({"eos": "</s>"} | kind.roles).items()}
    backend = _learn_subwords([*lines, *[_WORDS] * 50], kind.is_byte_level)
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, **roles)
    tokenizer.add_tokens(["<think>"] * (name == "qwen3"))  # which is not marked as special
    if kind.turns:
        ask, asked, answer, answered = map(json.dumps, kind.turns)
        space = json.dumps(" " * (name == "mistral"))
        tokenizer.chat_template = (
            f"{{{{ {ask} + messages[0].content + {asked} + {answer} }}}}{{% if messages[1] %}}"
            f"{{{{ {space} + messages[1].content + {answered} }}}}{{% endif %}}"
        )
    tokenizer.save_pretrained(folder)

    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("eos", "pad")}
    settings = SHAPE | ids | kind.config | {"vocab_size": len(tokenizer) + 3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind.model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # so that no bias is 0, and positions matter
            parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config.update(do_sample=True, temperature=0.6)  # as chat models have it
    model.save_pretrained(folder)
    return folder


def _learn_subwords(lines, is_byte_level):
    special = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
    if is_byte_level:
        learner = tokenizers.ByteLevelBPETokenizer()
        learner.train_from_iterator(lines, 420, special_tokens=special, show_progress=False)
        return tokenizers.Tokenizer.from_str(learner.to_str())
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=pieces, show_progress=False)
    backend.train_from_iterator(map(str.strip, lines), trainer)
    content = json.loads(backend.to_str())
    content["added_tokens"] = content["added_tokens"][: len(special)]
    # As in models that were converted from sentencepiece, merges can spell a special token.
    vocabulary = content["model"]["vocab"]
    vocabulary |= {piece: len(vocabulary) + n for n, piece in enumerate(["<", ">", "<s"])}
    content["model"]["merges"] += [["<", "s"], ["<s", ">"]]
    backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend

"""This module writes a fine-tuned model back: whole, as PEFT's adapters, or for CTranslate2."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace

from mtdist.checkpoint.container import write_safetensors
from mtdist.checkpoint.file import Checkpoint
from mtdist.config.commands.export import ExportConfig
from mtdist.config.options import Values
from mtdist.errors import ConfigError
from mtdist.interop.export_job import BEAM
from mtdist.interop.huggingface import pretrained_examples as examples
from mtdist.interop.huggingface.reader import quietly
from mtdist.interop.huggingface.tokenizer_files import write_json
from mtdist.interop.huggingface.tokenizer_reader import DIRECTIONS_KEY, PROMPT_KEY, SPOKEN_LANG_KEY
from mtdist.interop.usage_example import UsageExample
from mtdist.model.pretrained.spec import LORA_ALPHA, OUTPUT_BIAS, PretrainedSpec
from mtdist.model.pretrained.surgery import merge_corrections, select_adapters
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.pretrained.vocabulary import CONFIG_FILE

# These suit the base's own task, such as summaries. The model was not validated with them.
_DROPPED_SEARCH_KEYS = (
    *("min_length", "min_new_tokens", "max_new_tokens", "length_penalty"),
    *("no_repeat_ngram_size", "forced_bos_token_id", "transformers_version"),
)
_PEFT_TASKS = {"encoder-decoder": "SEQ_2_SEQ_LM", "decoder-only": "CAUSAL_LM"}  # Whisper fits none
_METADATA = {"format": "pt"}
_PEFT_PREFIX, _SPECIAL_KEY = "base_model.model.", "extra_special_tokens"


@dataclass(frozen=True)
class PretrainedExport:
    """This class writes one checkpoint into `staging`. Each method returns the usage example."""

    config: ExportConfig
    checkpoint: Checkpoint
    spec: PretrainedSpec
    tokenizer: PretrainedTokenizer
    """The checkpoint's tokenizer, with the directions that the export is for."""
    staging: Path

    def write(self) -> UsageExample:
        """Write the format that --to names."""
        if self.config.to == "fairseq":
            raise ConfigError(
                "fairseq cannot load a pretrained model. Use --to huggingface, ctranslate2 or peft."
            )
        if self.config.to == "peft":
            return self._write_adapters()
        if self.config.to == "ctranslate2":
            return self._write_ctranslate2()
        self._write_model(self.staging, self.spec.config)
        return examples.use_transformers(self.tokenizer, self.config.output)

    def _write_model(self, folder: Path, config: Values) -> None:
        write_safetensors(folder / "model.safetensors", self.checkpoint.merge().weights, _METADATA)
        # `save_pretrained` would call flan-T5's output layer tied, which transformers 4 believes.
        write_json(folder / "config.json", config)
        self._write_settings(folder)

    def _write_settings(self, folder: Path) -> None:
        write_json(folder / "generation_config.json", self._choose_search())
        self._write_tokenizer(folder)

    def _write_tokenizer(self, folder: Path) -> None:
        tokenizer, directions = self.tokenizer, self.tokenizer.language_pairs
        for name, content in tokenizer.vocabulary.files.items():
            (folder / Path(name).name).write_bytes(content)
        settings = json.loads(tokenizer.vocabulary.files[CONFIG_FILE])
        settings |= tokenizer.family.describe_direction(directions[0], tokenizer.description.added)
        if tags := [t for t in tokenizer.description.added if t in tokenizer.family.tags.values()]:
            settings[_SPECIAL_KEY] = [*dict.fromkeys([*(settings.get(_SPECIAL_KEY) or ()), *tags])]
        if prompt := tokenizer.description.prompt:
            settings |= {PROMPT_KEY: asdict(prompt), "padding_side": "left"}
        if spoken_lang := tokenizer.description.spoken_lang:
            settings[SPOKEN_LANG_KEY] = spoken_lang
        write_json(folder / CONFIG_FILE, settings | {DIRECTIONS_KEY: directions})

    def _choose_search(self) -> Values:
        """Return the base's search, with room for whole sentences and the first direction's tag."""
        base, tokenizer = self.spec.generation, self.tokenizer
        search = {"num_beams": BEAM} | {k: base[k] for k in base if k not in _DROPPED_SEARCH_KEYS}
        search |= tokenizer.family.describe_search(
            tokenizer.language_pairs[0], tokenizer.special_ids, self._max_length
        )
        # Whisper's timestamps follow this token, and transformers needs them for long files.
        last = base.get("no_timestamps_token_id", tokenizer.target_size)
        banned = [index for index in self.spec.list_banned_ids(tokenizer) if index <= last]
        search["suppress_tokens"] = banned or None
        return {key: value for key, value in search.items() if value is not None}

    @property
    def _max_length(self) -> int:
        return self.checkpoint.model_config.max_target_positions

    def _write_adapters(self) -> UsageExample:
        spec, rank = self.spec, self.checkpoint.model_config.lora_rank
        if not rank or spec.runs > 1:
            reason = f"fit an earlier fine-tuning of {spec.name}" if rank else "do not exist"
            raise ConfigError(
                f"The adapters of {self.config.path} {reason}. --to peft needs a run with "
                "--lora-rank from the base model itself. --to huggingface writes the whole model."
            )
        tensors = select_adapters(self.checkpoint.weights)
        targets = sorted({name.rsplit(".", 2)[0] for name in tensors})
        weights = merge_corrections(spec, self.checkpoint.weights)
        replaced = (*spec.token_matrices, OUTPUT_BIAS) if spec.new_rows else ()
        grown = {name: weights[name] for name in replaced if name in weights}
        named = {_PEFT_PREFIX + name: tensor for name, tensor in (tensors | grown).items()}
        write_safetensors(self.staging / "adapter_model.safetensors", named, _METADATA)
        adapter = {
            "peft_type": "LORA",
            "task_type": _PEFT_TASKS.get(self.tokenizer.family.architecture),
            "base_model_name_or_path": spec.name,
            "r": rank,
            "lora_alpha": LORA_ALPHA,
            "target_modules": targets,
        }
        write_json(self.staging / "adapter_config.json", adapter)
        self._write_settings(self.staging)
        shapes = {name: list(tensor.shape) for name, tensor in grown.items()}
        return examples.use_peft(self.tokenizer, self.config.output, spec, shapes)

    def _write_ctranslate2(self) -> UsageExample:
        try:
            from ctranslate2.converters import TransformersConverter
        except ImportError:
            raise ConfigError("--to ctranslate2 needs: pip install ctranslate2") from None
        if not self.tokenizer.has_shared_vocabulary:
            raise ConfigError("CTranslate2 cannot convert this model: it has two vocabularies.")
        whole, converted = self.staging / "whole", self.staging / "converted"
        whole.mkdir()
        self._write_model(whole, self.tokenizer.family.converter_keys | self.spec.config)
        try:
            with quietly():
                converter = TransformersConverter(str(whole))
                converter.load_tokenizer = self._stand_in_for_tokenizer
                converter.convert(str(converted), quantization=self.config.quantization)
        except (ValueError, NotImplementedError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise ConfigError(f"CTranslate2 cannot convert this model: {reason}.") from None
        for file in converted.iterdir():
            file.rename(self.staging / file.name)
        for folder in (whole, converted):
            shutil.rmtree(folder)
        self._write_tokenizer(self.staging)
        beam = self._choose_search()["num_beams"]
        return examples.use_ctranslate2(self.tokenizer, self.config.output, beam, self._max_length)

    def _stand_in_for_tokenizer(self, *_: object, **__: object) -> SimpleNamespace:
        """Return what the converter asks of a tokenizer, since transformers' omit some tokens."""
        tokens, roles = self.tokenizer.list_tokens("source"), self.tokenizer.special_ids._asdict()
        return SimpleNamespace(
            get_vocab=lambda: {token: index for index, token in enumerate(tokens)},
            convert_ids_to_tokens=tokens.__getitem__,
            special_tokens_map={},
            **{f"{role}_token": tokens[index] for role, index in roles.items()},
        )

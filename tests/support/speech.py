"""This module makes a tiny random Whisper, and clips of tones that stand for words."""

import numpy as np
import soundfile
import tokenizers
import torch
import transformers

WORDS = ("null", "eins", "zwei", "drei")
_LANGUAGES = [f"<|{code}|>" for code in ("en", "de", "fr", "zh")]
_TASKS = ["<|translate|>", "<|transcribe|>"]
_OTHERS = ["<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]


def write_tiny_whisper(folder, text):
    """Write the model into `folder`. Its subwords are learned from the folder `text`."""
    folder.mkdir(parents=True)
    learner = tokenizers.ByteLevelBPETokenizer()
    lines = [*(text / "train.xx").read_text().splitlines(), *[" ".join(["", *WORDS])] * 500]
    learner.train_from_iterator(lines, 300, show_progress=False)
    learner.save_model(str(folder))
    tokenizer = transformers.WhisperTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    special = ["<|startoftranscript|>", *_LANGUAGES, *_TASKS, *_OTHERS]
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    tokenizer.add_tokens(["<|0.00|>", "<|0.02|>"])
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)

    find = tokenizer.convert_tokens_to_ids
    ids = {f"{role}_token_id": tokenizer.eos_token_id for role in ("bos", "pad", "eos")}
    ids["decoder_start_token_id"] = find(special[0])
    shape = {"d_model": 20, "max_target_positions": 32, "vocab_size": len(tokenizer)}
    for stack, layers in (("encoder", 1), ("decoder", 2)):
        shape |= {f"{stack}_layers": layers, f"{stack}_ffn_dim": 8, f"{stack}_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**shape, **ids))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.4 * torch.randn_like(parameter) * parameter.requires_grad
    model.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={tag: find(tag) for tag in _LANGUAGES},
        task_to_id={tag.strip("<|>"): find(tag) for tag in _TASKS},
        no_timestamps_token_id=find(_OTHERS[-1]),
        forced_decoder_ids=[[1, None], [2, find(_TASKS[1])]],
        suppress_tokens=[find(":"), find(special[0])],
        begin_suppress_tokens=[tokenizer.eos_token_id],
    )
    model.save_pretrained(folder)
    return folder


def make_tone(pitch, seconds=0.3, rate=16_000):
    return 0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)


def write_clips(folder, count=16):
    """Write different clips into `folder`/clips, and return a table that gives each a word."""
    (folder / "clips").mkdir(parents=True)
    for number in range(count):
        tone = make_tone(300 * (1 + number % len(WORDS)) + number)
        soundfile.write(folder / f"clips/{number}.wav", tone, 16_000)
    rows = (f"clips/{number}.wav\t{WORDS[number % len(WORDS)]}\n" for number in range(count))
    (table := folder / "clips.tsv").write_text("".join(["audio\tde\n", *rows]))
    return table

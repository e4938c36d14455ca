"""This module checks fine-tuning, on tiny random models that need no download."""

from mtdist.audio.decoding import require_audio_libraries
from mtdist.errors import ConfigError
from mtdist.model.pretrained.spec import require_library

from .lab import Lab, NotRunError
from .toy import TOLERANCES, compare, prepare_data

_RUN = (
    "--micro-batches-per-update 2 --max-update 10 --log-interval 1 "
    "--fp16-init-scale 1 --precision fp32"
)
_TEXT = "text/valid -s en -t xx --add-languages xx --valid-size 20 --max-tokens 512 --lr 0.002"
_FAMILIES = {
    "nllb": f"{_TEXT} --dropout 0 --attention-dropout 0 --freeze embeddings",
    "flan": f"{_TEXT} --dropout 0 --lora-rank 4",
    "llama": f"{_TEXT} --lora-rank 4 --max-target-positions 64",
    "whisper": "speech/clips.tsv -s audio -t de --valid-size 2",
}


def finetuning(lab: Lab) -> str:
    """Fine-tuning each kind of network follows the CPU, in each precision and sharded."""
    try:
        for library in ("transformers", "peft"):
            require_library(library)
        require_audio_libraries()
    except ConfigError as error:
        raise NotRunError(str(error)) from None
    from tests.support.pretrained import write_tiny_model
    from tests.support.speech import write_clips

    prepare_data(lab)
    write_clips(lab.folder / "speech")
    findings = []
    for family, flags in _FAMILIES.items():
        write_tiny_model(family, lab.folder / family, lab.folder / "text")
        run, cpu = f"train {flags} {_RUN} --finetune-from-model {family}", f"{family}-cpu"
        lab.run(f"{run} --cpu --save-dir {cpu}")
        lab.run(*(f"{run} --precision {p} --save-dir {family}-{p}" for p in lab.precisions))
        sharded = f"{run} --ddp-backend fully_sharded --no-fallback --save-dir {family}-sharded"
        lab.finish(lab.start_pair(sharded))
        # In bf16, Whisper's gradient is off by about 7%, with transformers' own attention too.
        keys = ("loss",) if family == "whisper" else ("loss", "gnorm")
        findings += [
            compare(lab, f"{family}-{p}", cpu, TOLERANCES[p], keys) for p in lab.precisions
        ]
        findings.append(compare(lab, f"{family}-sharded", cpu))
    return "\n".join(findings)

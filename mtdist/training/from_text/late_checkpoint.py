"""This module checks node0's choices against a checkpoint that it got only after making them."""

from mtdist.checkpoint.file import Checkpoint
from mtdist.config.choices.stored import keep_stored_choices
from mtdist.errors import OutdatedChoicesError
from mtdist.training.data import TrainingData
from mtdist.training.from_text.node_config import get_given_options


def require_choices_of(checkpoint: Checkpoint, data: TrainingData) -> None:
    """Have the run prepared again, unless node0 has chosen what the checkpoint stores.

    The same command and text give the same choices, but a run may have begun with another limit,
    another world size or a smaller corpus.
    """
    config, options = data.config, checkpoint.training.options if checkpoint.training else {}
    if (choices := config.preparation.choices) is None or config.checkpoints.no_save:
        return  # without saving, node0 would not find the checkpoint the next time either
    stored = keep_stored_choices(options.get("choices") or {}, get_given_options(config), options)
    vocabularies = [t.compute_fingerprints() for t in (checkpoint.tokenizer, data.tokenizer)]
    if choices | stored != choices or vocabularies[0] != vocabularies[1]:
        raise OutdatedChoicesError(
            "another node had this run's checkpoint, which holds other choices than node0 has made."
        )

"""This module decides which choices of its earlier starts a resumed run keeps."""

from mtdist.config.choices.facts import drop_given
from mtdist.config.options import Values

# A stored choice lapses if the user now sets an option from which it followed.
_FOLLOWS_FROM = {
    "max_epoch": {"max_update"},
    "max_update": {"max_epoch"},
    "max_tokens": {"batch_size"},
    "batch_size": {"max_tokens"},
    "micro_batches_per_update": {"update_freq", "batch_size", "max_tokens"},
    "lr": {"optimizer"},
    "weight_decay": {"optimizer"},
    "label_smoothing": {"criterion"},
    "patience": {"disable_validation"},
}


def keep_stored_choices(stored: Values, given: Values, stored_options: Values) -> Values:
    """Return the choices of an earlier start that still hold with the options given now."""
    changed = {name for name, value in given.items() if value != stored_options.get(name)}
    return {
        name: value
        for name, value in drop_given(stored, given).items()
        if changed.isdisjoint(_FOLLOWS_FROM.get(name, ()))
    }

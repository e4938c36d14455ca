"""This module declares the options of `mtdist demo`."""

from mtdist.config.options import section
from mtdist.config.value_types import UserPath


@section
class DemoConfig:
    """Train on a toy language pair with two ranks connected by TCP, then evaluate the model."""

    work_dir: UserPath | None = None
    """Keep the text, the cache and the checkpoints in this folder, or in a new folder inside it
    if their names are taken. By default they are deleted."""

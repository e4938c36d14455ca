"""This module defines the expected errors. Any other exception is a bug.

Each error's message says what is wrong, where, and what to do.
"""

import signal


class MtdistError(Exception):
    """This is the base of every error that mtdist raises on purpose."""

    exit_code = 1


class ConfigError(MtdistError):
    """A flag or config key is unknown, or the settings cannot work."""

    exit_code = 2


class DataError(MtdistError):
    """Text, a data-bin or a checkpoint is missing, damaged or cannot be written."""

    exit_code = 3


class ClusterError(MtdistError):
    """The ranks cannot meet, agree or stay connected."""

    exit_code = 4


class OutdatedChoicesError(MtdistError):
    """A run from text must be prepared again. `train` does that, so no caller sees this error."""

    exit_code = 75  # EX_TEMPFAIL


class InterruptError(MtdistError):
    """A signal stopped the run."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def rebuild_error(exit_code: int, message: str) -> MtdistError:
    """Rebuild an error that crossed a process boundary as its exit code and message."""
    if exit_code > 128:
        return InterruptError(message, exit_code - 128)
    kinds = (ConfigError, DataError, ClusterError, OutdatedChoicesError)
    return {kind.exit_code: kind for kind in kinds}.get(exit_code, MtdistError)(message)


def describe_os_error(error: OSError) -> str:
    """Return the file name and the cause of `error`, without its errno."""
    cause = error.strerror or str(error)
    return f"{error.filename}: {cause}" if error.filename else cause

"""This module dispatches to a command, and turns its errors into messages and exit codes."""

import atexit
import gc
import importlib
import io
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from mtdist.allocator import keep_freed_memory
from mtdist.errors import ConfigError, DataError, MtdistError, describe_os_error
from mtdist.version import __version__

COMMANDS = {
    "preprocess": "turn parallel text into a data-bin",
    "train": "train a model, on one machine or several",
    "generate": "translate and score a split of a data-bin",
    "translate": "translate plain text",
    "interactive": "translate text, printing fairseq's S, H, D and P lines",
    "evaluate": "compare models or translations by BLEU and chrF++",
    "score": "score translations against references",
    "validate": "report a checkpoint's loss on splits of a data-bin",
    "average": "average the weights of several checkpoints",
    "export": "convert a checkpoint for CTranslate2, Hugging Face or fairseq",
    "plot": "draw the loss, BLEU and speed of runs, or a link's bandwidth",
    "join": "join a training run, given only node0's address",
    "bench": "measure the link between ranks, as nccl-tests does",
    "doctor": "check this machine, and try each backend",
    "demo": "train and translate a toy language, in about a minute",
}
_DECODING_COMMANDS = ("generate", "translate", "interactive", "evaluate")
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_USAGE = "\n".join(
    [
        "usage: mtdist COMMAND [flags]\n",
        *(f"  {command:13}{summary}" for command, summary in COMMANDS.items()),
        "\n'mtdist COMMAND --help' lists a command's flags.",
    ]
)


def main() -> None:
    """Run `mtdist COMMAND` or `mtdist-COMMAND`."""
    # Imports create a million long-lived objects, and garbage collection over them takes a second.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    program, arguments = Path(sys.argv[0]).name, sys.argv[1:]
    if program.startswith("mtdist-"):
        arguments.insert(0, program.removeprefix("mtdist-"))
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the caller has closed it
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except MtdistError as error:
        _exit(error.exit_code, str(error))
    except KeyboardInterrupt as interrupt:
        _exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))
    except BrokenPipeError:  # as in `mtdist generate | head`
        _exit(128 + signal.SIGPIPE)
    except OSError as error:
        _exit(DataError.exit_code, f"{describe_os_error(error)}.")


def _exit(exit_code: int, message: str = "") -> NoReturn:
    """Print `message` and exit with `exit_code`, even if the terminal or the pipe is gone."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, message and f"mtdist: {message}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # or Python would try once more, and exit with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(exit_code)


def _dispatch(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help"]:
            print(_USAGE)
        case ["--version"]:
            print(f"mtdist {__version__}")
        case [command, *flags] if command in COMMANDS:
            # Unwind as Ctrl-C does, so that temporary files are removed.
            signal.signal(signal.SIGTERM, _raise_interrupt)
            if command in _DECODING_COMMANDS:
                keep_freed_memory()
            importlib.import_module(f"mtdist.cli.{command}").run(flags)
        case [word, *_]:
            raise ConfigError(f"There is no command '{word}'.\n{_USAGE}")
        case _:
            raise ConfigError(f"Name a command.\n{_USAGE}")


def _raise_interrupt(signal_number: int, _: object) -> None:
    raise KeyboardInterrupt(signal_number)

"""This module says which signals stop a run, and which node received one."""

import signal

SIGNAL_POLL_SECONDS = 0.1
"""How often a waiting main thread must wake. Handlers run only then, and the kernel may hand a
signal to another thread."""


def list_stop_signals() -> list[signal.Signals]:
    """Return the signals that ask a run to save and stop. Under nohup, SIGHUP is not one."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def describe_signalled_node(rank: int, host: str) -> str:
    return f"The signal went to rank {rank}, on {host}."

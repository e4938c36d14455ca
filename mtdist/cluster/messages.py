"""What supervisors, the coordinator and workers tell each other: one bounded JSON line each."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

MAX_MESSAGE_BYTES = 2**16
MAX_DETAIL_CHARACTERS = 4000

Rung = Literal["nccl", "nccl-socket", "gloo"]
Cause = Literal[
    "finished",  # did its job, or saved and stopped when asked to
    "error",  # bad input or a bug, which a restart would only repeat
    "lost",  # the rank's supervisor went silent
    "killed",  # a signal ended the worker
    "backend",  # a collective raised, aborted the process, or hung
    "aborted",  # ended by its supervisor because another rank failed
]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Heartbeat(_Message):
    """In any direction: still here. From a worker, it means that work is getting done."""

    kind: Literal["heartbeat"] = "heartbeat"


class Hello(_Message):
    """Supervisor to coordinator, first."""

    kind: Literal["hello"] = "hello"
    rank: int
    identity: dict[str, str]
    """Everything that all ranks must agree on, by the name that a user knows it under."""


class Assignment(_Message):
    """Supervisor to worker, first."""

    kind: Literal["assignment"] = "assignment"
    rank: int
    local_rank: int
    world_size: int
    listen_host: str
    options: dict[str, Any]


class Ready(_Message):
    """Worker to coordinator: loaded, and waiting for `Start`."""

    kind: Literal["ready"] = "ready"
    has_gpu: bool
    why_no_nccl: str | None
    store_port: int | None
    """Where rank 0's worker will serve the generation's store."""


class Start(_Message):
    """Coordinator to worker."""

    kind: Literal["start"] = "start"
    generation: int
    rung: Rung
    reason: str
    """Why this rung."""
    store_port: int | None
    store_host: str | None = None
    peer_host: str | None = None
    """The addresses of rank 0 and of a rank on another node, as this rank can reach them."""


class Connected(_Message):
    """Worker to supervisor: the group has passed its bandwidth check."""

    kind: Literal["connected"] = "connected"


class Saved(_Message):
    """Worker to supervisor: there is a new checkpoint."""

    kind: Literal["saved"] = "saved"


class Ended(_Message):
    """Worker or supervisor to coordinator: this rank's generation is over."""

    kind: Literal["ended"] = "ended"
    cause: Cause
    detail: str = ""
    exit_code: int = 0
    connected: bool = False
    saved: bool = False


class Abort(_Message):
    """Coordinator to supervisor: another rank failed, so end the worker and report."""

    kind: Literal["abort"] = "abort"


class Restart(_Message):
    """Coordinator to supervisor: start a fresh worker."""

    kind: Literal["restart"] = "restart"
    reason: str


class Exit(_Message):
    """Coordinator to supervisor, last."""

    kind: Literal["exit"] = "exit"
    exit_code: int
    reason: str = ""


Message: TypeAlias = (
    Heartbeat
    | Hello
    | Assignment
    | Ready
    | Start
    | Connected
    | Saved
    | Ended
    | Abort
    | Restart
    | Exit
)
_ANY_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def encode(message: Message) -> bytes:
    return message.model_dump_json().encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything but a well-formed message."""
    return _ANY_MESSAGE.validate_json(line)

"""This module defines the messages between the coordinator, the supervisors and the workers.

Each message is one line of JSON of bounded size. Only `ChunkHeader` is followed by raw bytes.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyAddress,
    PositiveInt,
    TypeAdapter,
)

from mtdist.files import hash_file
from mtdist.logs import escape_controls

MAX_MESSAGE_BYTES = 2**16
MAX_CHUNK_BYTES = 2**15
MAX_DETAIL_CHARACTERS = 4000

Backend = Literal["nccl", "nccl-socket", "gloo"]
Cause = Literal[
    "finished",  # the worker completed the job, or saved and stopped when asked to
    "stopped",  # a signal stopped the node at once, without a save
    "regrouping",  # the worker saved and ended, so that a returning rank can take part
    "error",  # bad input or a bug, which a restart would only repeat
    "lost",  # the rank's supervisor went silent, or its address has gone
    "killed",  # a signal ended the worker
    "memory",  # the worker ran out of memory, and the next one can use less
    "backend",  # a collective raised, aborted the process, or hung
    "aborted",  # the supervisor ended the worker because another rank failed
]
PathFault = Literal["unreachable", "stalled"]
Port = Annotated[int, Field(gt=0, lt=2**16)]


Line = Annotated[str, AfterValidator(escape_controls)]
Lines = Annotated[str, AfterValidator(partial(escape_controls, keep="\n\t"))]
ShortText = Annotated[str, Field(max_length=256), AfterValidator(escape_controls)]
Budgets = dict[ShortText, PositiveInt]
"""The memory limit for each kind of work, in a unit that the workers define."""
# No separator and no leading dot, so that a peer's file cannot land outside its folder.
FileName = Annotated[str, Field(pattern=r"^[^./\\\x00-\x1f][^/\\\x00-\x1f]*$", max_length=200)]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Heartbeat(_Message):
    """The sender is alive. From a worker, a heartbeat also means that it is making progress."""

    kind: Literal["heartbeat"] = "heartbeat"


class Preparing(_Message):
    """Node0 answers each connection with this alone, until it has prepared its text."""

    kind: Literal["preparing"] = "preparing"


# A new connection starts with the next four messages, in this order. Each fits in one small packet,
# so that it arrives even over a path that drops large packets. Nodes compare their versions only in
# `Hello` or `JoinRequest`, so a change to those or to these four hides a version mismatch.


class Greeting(_Message):
    """Each node opens the handshake with a random challenge."""

    kind: Literal["greeting"] = "greeting"
    nonce: ShortText
    is_returning: bool = False
    """Whether the node has been in this job before, so that its path needs no second check."""


class Proof(_Message):
    """Each node answers the other's challenge, to show that it knows the secret."""

    kind: Literal["proof"] = "proof"
    digest: ShortText
    """An HMAC for each key that the sender has, with spaces between them."""


class Endpoint(_Message):
    """Each node says where it listens for the path check, and describes its interface."""

    kind: Literal["endpoint"] = "endpoint"
    node: ShortText
    interface: ShortText
    mtu: int
    address: IPvAnyAddress
    port: Port
    ticket: ShortText
    """The random text that the peer must send first when it connects to this port."""
    own_host: ShortText
    peer_host: ShortText
    """The peer's address as the sender sees it. `own_host` is the sender's end of the channel."""


class PathResult(_Message):
    """Each node says whether its payload came back from the other."""

    kind: Literal["path"] = "path"
    fault: PathFault | None


# A node that fetches node0's data continues with these messages.


class JoinRequest(_Message):
    """The joining node asks for the job, and gives its version of mtdist."""

    kind: Literal["join"] = "join"
    version: ShortText


class DataRequest(_Message):
    """A node with its own rank and its own copy of the text asks for what node0 has prepared."""

    kind: Literal["data"] = "data"
    rank: int
    identity: dict[Line, Line]
    proof: ShortText
    """These two come from the node's `TextInputs`."""


class OfferedFile(_Message):
    """This entry of a `Listing` describes one file."""

    name: FileName
    size: Annotated[int, Field(ge=0)]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

    @classmethod
    def from_path(cls, path: Path) -> "OfferedFile":
        return cls(name=path.name, size=path.stat().st_size, sha256=hash_file(path))


class Offer(_Message):
    """Node0 sends the job's options, and the number of data folders that follow."""

    kind: Literal["offer"] = "offer"
    options: dict[str, Any]
    choices: dict[str, Any] | None = None
    """The options that node0 has chosen, or None if the data is a data-bin."""
    folders: PositiveInt
    admits_by_data: bool = False
    """Whether node0 generated its token, in which case a node with the data needs no token."""


class Listing(_Message):
    """Node0 lists the files of one folder, and then answers each `Fetch` until `Fetched`."""

    kind: Literal["listing"] = "listing"
    files: list[OfferedFile]
    has_more: bool = False
    """Whether the list continues in the next message."""


class Fetch(_Message):
    """The joining node asks for one file of the last `Listing`."""

    kind: Literal["fetch"] = "fetch"
    name: FileName


class Fetched(_Message):
    """The joining node has all files of the last `Listing`."""

    kind: Literal["fetched"] = "fetched"


class ChunkHeader(_Message):
    """Node0 announces that `size` raw bytes of the requested file follow this line."""

    kind: Literal["chunk"] = "chunk"
    size: Annotated[int, Field(gt=0, le=MAX_CHUNK_BYTES)]


class RankRequest(_Message):
    """The joining node asks for up to `count` ranks."""

    kind: Literal["rank_request"] = "rank_request"
    count: PositiveInt


class RankGrant(_Message):
    """Node0 has reserved `count` consecutive ranks for the joining node."""

    kind: Literal["rank_grant"] = "rank_grant"
    first_rank: PositiveInt
    count: PositiveInt


# A rank continues with these messages.


class Hello(_Message):
    """A supervisor introduces its rank to the coordinator, before any other message."""

    kind: Literal["hello"] = "hello"
    rank: int
    identity: dict[Line, Line]
    """All values that the ranks must agree on, under the names that a user knows."""
    ranks_with_gpu: frozenset[int] = frozenset()
    """The value from the last `Start`, which a restarted node0 would otherwise have lost."""


class Assignment(_Message):
    """A supervisor gives its worker the rank and the options, before any other message."""

    kind: Literal["assignment"] = "assignment"
    rank: int
    local_rank: int
    world_size: int
    options: dict[str, Any]
    facts: dict[str, str] = {}
    """The `Job.facts` that the nodes compared. The worker checks that they are still true."""
    has_had_checkpoint: bool = False
    """Whether an earlier worker of this rank has sent `Saved` or `Resumed`."""


class Ready(_Message):
    """A worker tells the coordinator that it has loaded, and waits for `Start`."""

    kind: Literal["ready"] = "ready"
    has_gpu: bool
    chose_cpu: bool = False
    """Whether the user has passed --cpu on this node."""
    why_no_nccl: Line | None
    """The reason why this worker cannot use NCCL, or None if it can."""
    versions: dict[Line, Line] = {}


class Start(_Message):
    """The coordinator tells each worker to form the process group of a new attempt."""

    kind: Literal["start"] = "start"
    attempt: int
    rank: int
    world_size: int
    """The size of this attempt, which may lack some of the job's ranks. `rank` counts within it."""
    memory_budgets: Budgets = {}
    """The lowest budgets that any earlier worker has asked for."""
    backend: Backend
    reason: Lines
    """Why this backend was chosen."""
    is_fallback: bool = False
    warnings: list[Lines] = []
    ranks_with_gpu: frozenset[int] = frozenset()
    """The ranks of the job that have had a GPU in this run."""
    store_port: Port | None
    """The port of the attempt's TCPStore in rank 0's worker, or None if there is only one rank."""
    store_host: str | None = None
    """The address of rank 0, as this rank can reach it."""
    peer_host: str | None = None
    """The address of a rank on another node, whose route decides the network interface."""


class Connected(_Message):
    """A worker tells its supervisor that the process group has passed the bandwidth check."""

    kind: Literal["connected"] = "connected"


class Working(_Message):
    """A worker sends its supervisor a heartbeat that carries a status for `Job.on_status`."""

    kind: Literal["working"] = "working"
    status: dict[str, Any]


class Writing(_Message):
    """A worker tells its supervisor that it has begun, or finished, writing a checkpoint."""

    kind: Literal["writing"] = "writing"
    is_over: bool


class Saved(_Message):
    """A worker tells its supervisor that there is a new checkpoint."""

    kind: Literal["saved"] = "saved"


class Resumed(_Message):
    """A worker tells its supervisor that it has resumed from a checkpoint in the save folder."""

    kind: Literal["resumed"] = "resumed"


class Ended(_Message):
    """A worker or its supervisor tells the coordinator how this rank's attempt has ended."""

    kind: Literal["ended"] = "ended"
    cause: Cause
    detail: Lines = ""
    """What went wrong, or the result of a job that has one."""
    exit_code: int = 0
    memory_budgets: Budgets = {}
    """The budgets for the next worker, if the cause is `memory`."""
    connected: bool = False
    """Whether the worker had sent `Connected`."""
    saved: bool = False
    """Whether the worker had sent `Saved`."""
    is_stall: bool = False
    """Whether the cause `backend` stands for a missed deadline, and not for an error."""
    signalled_host: ShortText | None = None
    """The name of this rank's machine, if the worker got the signal that stopped the run."""
    is_leaving: bool = False
    """Whether a signal has told this rank's node to stop."""

    @property
    def is_failure(self) -> bool:
        return self.cause not in ("finished", "regrouping")


class Abort(_Message):
    """The coordinator tells a supervisor to end its worker, because another rank has failed."""

    kind: Literal["abort"] = "abort"


class Regroup(_Message):
    """The coordinator tells a worker to save after this update and end, so a rank can rejoin."""

    kind: Literal["regroup"] = "regroup"


class Restart(_Message):
    """The coordinator tells a supervisor to start a new worker for the next attempt."""

    kind: Literal["restart"] = "restart"
    reason: Lines


class Exit(_Message):
    """Node0 tells a peer to exit, because the job is over or the peer is refused."""

    kind: Literal["exit"] = "exit"
    exit_code: int
    reason: Lines = ""


Message: TypeAlias = (
    Heartbeat
    | Preparing
    | Greeting
    | Proof
    | Endpoint
    | PathResult
    | JoinRequest
    | DataRequest
    | Offer
    | Listing
    | Fetched
    | Fetch
    | ChunkHeader
    | RankRequest
    | RankGrant
    | Hello
    | Assignment
    | Ready
    | Start
    | Connected
    | Working
    | Writing
    | Saved
    | Resumed
    | Ended
    | Abort
    | Regroup
    | Restart
    | Exit
)
_ANY_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def encode(message: Message) -> bytes:
    return message.model_dump_json().encode() + b"\n"


def decode(line: bytes) -> Message:
    """Parse one line, and raise a `ValueError` unless it is a well-formed message."""
    return _ANY_MESSAGE.validate_json(line)


BACKEND_NAMES: dict[Backend, str] = {
    "nccl": "NCCL",
    "nccl-socket": "NCCL over plain sockets",
    "gloo": "gloo",
}

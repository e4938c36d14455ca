"""This module defines the job that a command hands to `launch`."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mtdist.cluster.net.handshake import TOKEN_VARIABLE, Credentials
from mtdist.cluster.placement import Placement
from mtdist.config.options import Values, flatten, flatten_shared, to_flag
from mtdist.config.sections.cluster import ClusterConfig
from mtdist.version import __version__


@dataclass(frozen=True, repr=False)
class TextInputs:
    """These values stand for the text and the flags that one node of a run from text was given."""

    facts: Mapping[str, str]
    """Named values that must be equal on every node. They are shown if they differ."""
    digest: bytes
    """A hash of the training text, which admits a node if no token is set. It is never sent."""
    proof: str
    """A hash of the validation and test text too. Without the token, only a node that sends this
    hash gets any file. node0 never sends or logs it."""
    own_folders: Sequence[Path] = ()
    """The last of the job's folders, which any node with these inputs has made for itself."""

    @property
    def identity(self) -> dict[str, str]:
        return {"mtdist version": __version__, "job": "training from text", **self.facts}


@dataclass(frozen=True)
class JoinData:
    """This is what node0 sends to a node that runs `mtdist join`, or that trains from text."""

    options: Values
    """The option values that another node may take."""
    folders: Sequence[Sequence[Path]]
    """The files of each folder that the job reads."""
    choices: Values | None = None
    """The options that node0 has chosen, in a run from text."""
    inputs: TextInputs | None = None
    """What node0 has made the choices and the files from."""


@dataclass(frozen=True)
class Job:
    """A job is a worker program, its config, and the ranks that run it."""

    worker_module: str
    """The module that each worker runs as `__main__`. It must enter `supervised`."""
    config: object
    """The command's config, which each worker on this node gets."""
    cluster: ClusterConfig
    placement: Placement
    facts: Mapping[str, str] = field(default_factory=dict)
    """Named values, such as checksums of the data, that must be equal on every node."""
    data_digest: Sequence[bytes] | None = field(default=None, repr=False)
    """Hashes of the job's data, which serve as secrets. They are never logged or sent."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Defaults for the workers' environment variables."""
    join_data: JoinData | None = None
    """What other nodes can fetch, or None if the job has nothing to offer."""
    on_status: Callable[[Values | None], None] = lambda status: None
    """A callback for the status of this node's first worker, which is None once that has ended.
    The callback must not block."""

    @property
    def options(self) -> Values:
        return flatten(self.config) | {"distributed_world_size": self.placement.nominal_world_size}

    @property
    def identity(self) -> dict[str, str]:
        """All values that the nodes must agree on, under the names that a user knows."""
        options = self.options
        settings = {to_flag(name): str(options[name]) for name in flatten_shared(self.config)}
        return {"mtdist version": __version__, "job": self.worker_module, **self.facts, **settings}

    @cached_property
    def credentials(self) -> Credentials:
        return Credentials(self.data_digest)

    def explain_how_to_start(self, rank: int) -> str:
        """Return advice on starting a rank. It holds no secret, so any node may see it."""
        advice = f"Start it with the same command and --distributed-rank {rank}"
        if self.join_data and self.placement.world_size == 2:
            advice += f" (scripts/train_multinode.sh node{rank})"
        return f"{advice}."

    def explain_how_to_join(self) -> str:
        """Return the `mtdist join` command, for node0's own log only.

        The text shows a generated token, but never a token that the user has set.
        """
        if not self.join_data:
            return ""
        command = f"mtdist join {shlex.quote(str(self.placement.rendezvous))}"
        if self.credentials.user_token:
            return f"A machine without the data needs the same {TOKEN_VARIABLE}, and: {command}"
        token = self.credentials.generated_token
        return f"On a machine without the data, run: {TOKEN_VARIABLE}={token} {command}"

"""How ranks meet and what happens when they cannot."""

from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt

from mtdist.config.options import PER_NODE, Text, section
from mtdist.errors import ConfigError


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _parse_tcp_url(url: str) -> Address:
    try:
        parts = urlsplit(url)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            parts.hostname.encode("idna")  # the resolver's own test of a name
            return Address(parts.hostname, parts.port)
    except ValueError:
        pass
    raise ValueError("should be tcp://HOST:PORT, with node0's address and a port from 1 to 65535")


TcpUrl = Annotated[str, AfterValidator(lambda url: f"tcp://{_parse_tcp_url(url)}")]


@section
class ClusterConfig:
    """Cluster."""

    distributed_init_method: Annotated[TcpUrl | None, PER_NODE] = None
    """tcp://HOST:PORT, where rank 0 listens for the others. Without it, all ranks start here."""
    distributed_world_size: PositiveInt | None = None
    """Ranks in all. By default, one for each visible GPU. On one machine, those that find no GPU
    of their own become micro-batches, so that the batch size holds."""
    distributed_rank: Annotated[NonNegativeInt, PER_NODE] = 0
    """The rank of this node's first process."""
    nprocs_per_node: Annotated[PositiveInt | None, PER_NODE] = None
    """Ranks to start on this node when there is an init method. By default, one for each GPU."""
    distributed_backend: Literal["auto", "nccl", "gloo"] = "auto"
    """Where the ladder of NCCL, NCCL over plain sockets and gloo starts. auto is NCCL if every
    rank has it."""
    no_fallback: bool = False
    """Stop when the backend fails, instead of stepping down the ladder."""
    socket_ifname: Annotated[Text | None, PER_NODE] = None
    """The network interface, in NCCL's syntax (eth0, =eth0, ^lo,docker). By default
    NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, or else the one that routes to the peer."""
    rendezvous_timeout: Annotated[PositiveFloat, PER_NODE] = 900
    """Seconds to wait for all ranks, at the start and after one is lost."""
    startup_timeout: Annotated[PositiveFloat, PER_NODE] = 60
    """Seconds for a backend to connect and pass the bandwidth check."""
    peer_timeout: PositiveFloat = 20
    """Seconds of silence after which a node counts as lost."""
    distributed_timeout: Annotated[PositiveFloat, PER_NODE] = 600
    """Seconds for any one collective, or for a worker to make progress."""
    max_restarts: NonNegativeInt = 3
    """Give up after this many restarts in a row that reach no new checkpoint."""

    def __post_init__(self) -> None:
        world_size, rank = self.distributed_world_size, self.distributed_rank
        if self.distributed_init_method is None:
            if rank:
                raise ConfigError(
                    f"--distributed-rank {rank} needs node0's address: "
                    "add --distributed-init-method tcp://HOST:PORT."
                )
        elif world_size is None:
            raise ConfigError("--distributed-init-method needs --distributed-world-size.")
        elif (last := rank + (self.nprocs_per_node or 1) - 1) >= world_size:
            raise ConfigError(
                f"There is no rank {last} with --distributed-world-size {world_size}: "
                f"ranks run from 0 to {world_size - 1}."
            )

    @property
    def rendezvous(self) -> Address | None:
        url = self.distributed_init_method
        return _parse_tcp_url(url) if url else None

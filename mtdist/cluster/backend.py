"""A worker's way into the generation's group, on the rung that the coordinator chose."""

import logging
import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from mtdist.cluster.bandwidth import format_table, startup_check
from mtdist.cluster.group import BackendError, Group, TorchGroup, backend_errors
from mtdist.cluster.interfaces import InterfaceChoice, choose_interface
from mtdist.cluster.ladder import RUNG_NAMES
from mtdist.cluster.messages import Connected, Ready, Start
from mtdist.cluster.rendezvous import open_listener
from mtdist.cluster.worker_side import SupervisorLink
from mtdist.config.cluster import ClusterConfig

logger = logging.getLogger(__name__)

_NCCL_DEFAULTS = {
    # NCCL's warnings go to the supervisor, which quotes the last one if the worker dies.
    "NCCL_DEBUG": "WARN",
    "NCCL_DEBUG_FILE": "/dev/stderr",
    # The watchdog sleeps four times this long, a minute by default, before it reports a failure.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
}
_NCCL_PLAIN_SOCKETS = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
}


@dataclass(frozen=True)
class Connection:
    group: Group
    facts: dict[str, object]
    """How the group came about, for the run's records."""


def why_no_nccl(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it runs on the CPU"
    return None if dist.is_nccl_available() else "its torch was built without NCCL"


def connect(supervisor: SupervisorLink, config: ClusterConfig, device: torch.device) -> Connection:
    """Wait for the other ranks, form the group, and prove that it works."""
    assignment = supervisor.assignment
    is_store_host = assignment.rank == 0 and assignment.world_size > 1
    listener = open_listener(assignment.listen_host) if is_store_host else None
    ready = Ready(
        has_gpu=device.type == "cuda",
        why_no_nccl=why_no_nccl(device),
        store_port=listener.getsockname()[1] if listener else None,
    )
    start = supervisor.wait_for_start(ready)
    facts: dict[str, object] = {"generation": start.generation, "world_size": assignment.world_size}
    if assignment.world_size == 1:
        supervisor.send(Connected())
        return Connection(Group(), facts)

    assert start.peer_host
    interface = choose_interface(config.socket_ifname, start.peer_host)
    logger.info("rank %d of %d", assignment.rank, assignment.world_size)
    logger.info("network interface: %s (%s)", ",".join(interface.names), interface.reason)
    logger.info("backend: %s (%s)", RUNG_NAMES[start.rung], start.reason)
    _set_backend_variables(start, interface)
    group = _form_group(supervisor, start, listener, config, device)
    busbw = _check_bandwidth(group, device)
    supervisor.send(Connected())
    facts |= {"backend": start.rung, "reason": start.reason, "interface": interface.names[0]}
    return Connection(group, facts | {"busbw_gb_per_second": busbw})


def _set_backend_variables(start: Start, interface: InterfaceChoice) -> None:
    """NCCL reads these once, at its first call, which is why each rung needs a new process."""
    if start.rung == "gloo":
        os.environ["GLOO_SOCKET_IFNAME"] = interface.names[0]
        return
    family = "AF_INET6" if ":" in str(start.peer_host) else "AF_INET"
    for name, value in (_NCCL_DEFAULTS | {"NCCL_SOCKET_FAMILY": family}).items():
        os.environ.setdefault(name, value)
    os.environ["NCCL_SOCKET_IFNAME"] = "=" + ",".join(interface.names)
    if start.rung == "nccl-socket":
        os.environ.update(_NCCL_PLAIN_SOCKETS)


def _form_group(
    supervisor: SupervisorLink,
    start: Start,
    listener: socket.socket | None,
    config: ClusterConfig,
    device: torch.device,
) -> Group:
    assert start.store_host
    assert start.store_port
    rank, world_size = supervisor.assignment.rank, supervisor.assignment.world_size
    timeout = timedelta(seconds=config.distributed_timeout)
    backend = "gloo" if start.rung == "gloo" else "nccl"
    with backend_errors():
        store = dist.TCPStore(
            start.store_host,
            start.store_port,
            is_master=listener is not None,
            timeout=timeout,
            # Left to itself, the store would listen on every address.
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout
        )
    return TorchGroup(device if backend == "nccl" else torch.device("cpu"))


def _check_bandwidth(group: Group, device: torch.device) -> float:
    measurements = list(startup_check(group, device))
    logger.info("bandwidth check: all_reduce over %d ranks", group.world_size)
    for line in format_table(measurements):
        logger.info(line)
    if wrong := sum(measurement.wrong for measurement in measurements):
        raise BackendError(f"all_reduce gave {wrong} wrong values in the bandwidth check")
    busbw = measurements[-1].busbw
    logger.info("bus bandwidth: %.3g GB/s (%.0f Mbit/s)", busbw, busbw * 8000)
    return busbw

"""Choosing the network interface that NCCL and gloo use."""

import os
import socket
from dataclasses import dataclass

import psutil

from mtdist.errors import ClusterError, ConfigError


@dataclass(frozen=True)
class InterfaceChoice:
    names: tuple[str, ...]
    """Best first. There are several only if the user named several."""
    reason: str


def choose_interface(flag: str | None, peer_host: str) -> InterfaceChoice:
    """What the flag, or else NCCL's or gloo's variable, names; or else the route to the peer."""
    source, routed = _route_to(peer_host)
    variables = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
    settings = {"--socket-ifname ": flag} | {f"{name}=": os.environ.get(name) for name in variables}
    for setting, pattern in settings.items():
        if pattern:
            names = sorted(matching_names(pattern, list(_addresses())), key=lambda n: n != routed)
            if not names:
                raise ConfigError(f"{setting}{pattern} matches nothing. {describe_interfaces()}")
            # What an exclusion leaves over was not asked for, and may well be a bridge.
            wanted = names[:1] if pattern.startswith("^") else names
            return InterfaceChoice(tuple(wanted), f"named by {setting}{pattern}")
    if routed is None:
        raise ClusterError(
            f"No interface routes to {peer_host}. Name one with --socket-ifname. "
            + describe_interfaces()
        )
    return InterfaceChoice((routed,), f"{source} routes to {peer_host}")


def matching_names(pattern: str, names: list[str]) -> list[str]:
    """Apply NCCL's syntax: `^` to exclude, then `=` for whole names, then a list of prefixes."""
    exclude = pattern.startswith("^")
    items = pattern.removeprefix("^")
    exact = items.startswith("=")
    matched: list[str] = []
    for item in filter(None, map(str.strip, items.removeprefix("=").split(","))):
        # Unlike NCCL, take eth1 to mean eth1 alone when there is also an eth10.
        whole = exact or (item in names and not exclude)
        matched += [name for name in names if (name == item if whole else name.startswith(item))]
    return [n for n in names if n not in matched] if exclude else list(dict.fromkeys(matched))


def describe_interfaces() -> str:
    listed = (f"{name} ({', '.join(addresses)})" for name, addresses in _addresses().items())
    return f"This machine has: {', '.join(listed)}."


def _addresses() -> dict[str, list[str]]:
    """The interfaces that are up and have an IP address."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    families = (socket.AF_INET, socket.AF_INET6)
    addresses = {
        name: [entry.address for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: found for name, found in addresses.items() if found and name in up}


def _route_to(host: str) -> tuple[str | None, str | None]:
    """The source address and interface that the kernel would use. No packet is sent."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            source = probe.getsockname()[0]
    except OSError:
        return None, None
    owners = (name for name, addresses in _addresses().items() if source in addresses)
    return source, next(owners, None)

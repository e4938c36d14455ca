"""Two hosts on one machine: network namespaces joined by a cable. No root is needed."""

import os
import shlex
import shutil
import subprocess

from tests.support.requirements import unavailable

ADDRESSES = ("192.0.2.1", "192.0.2.2")
CABLES = ("cable0", "cable10")
# Each host has a bridge that comes first and leads nowhere, as Docker's does.
_DECOY = "ip link add docker0 type veth peer name decoy && ip link set decoy up"
_HOLD = ("sh", "-c", "echo holding && exec sleep 900")


class TwoHosts:
    def __init__(self, processes):
        self._path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        if not all(shutil.which(tool, path=self._path) for tool in ("ip", "unshare", "nsenter")):
            unavailable("two hosts need iproute2 and util-linux")
        if subprocess.run(["unshare", "-rn", "true"], capture_output=True, timeout=30).returncode:
            unavailable("this machine does not let users make network namespaces")
        self._holders = [processes.start("unshare", "-rn", *_HOLD)]
        self._holders[0].wait_for("holding")
        self._holders.append(processes.start(*self.on(0), "unshare", "-n", *_HOLD))
        self._holders[1].wait_for("holding")

        for host in (0, 1):
            self.run(host, f"ip link set lo up && {_DECOY} && ip link set docker0 up")
            self.run(host, "ip address add 198.51.100.1/24 dev docker0")
        other = self._holders[1].popen.pid
        self.run(0, f"ip link add {CABLES[0]} type veth peer name {CABLES[1]} netns {other}")
        for host, (address, cable) in enumerate(zip(ADDRESSES, CABLES, strict=True)):
            self.run(host, f"ip address add {address}/24 dev {cable} && ip link set {cable} up")

    def on(self, host):
        """The prefix that runs a command on a host."""
        pid = self._holders[host].popen.pid
        return shlex.split(f"nsenter --target {pid} --user --net --preserve-credentials")

    def run(self, host, script):
        command = [*self.on(host), "sh", "-c", script]
        subprocess.run(command, env={"PATH": self._path}, check=True, timeout=30)

"""`scripts/train_multinode.sh` on two hosts with a cable between them."""

import pytest

from tests.support.hosts import ADDRESSES, CABLES, TwoHosts
from tests.support.processes import ROOT
from tests.support.runs import RECIPE, assert_same_state, finish, inject, records


@pytest.fixture
def hosts(processes):
    return TwoHosts(processes)


@pytest.fixture
def start_node(hosts, processes, toy_bin):
    def start(rank, *flags, env=None):
        settings = {
            "MTDIST_NODE0_ADDRESS": ADDRESSES[0],
            "MTDIST_DATA": str(toy_bin),
            "MTDIST_RECIPE": str(RECIPE),
        }
        script = (ROOT / "scripts" / "train_multinode.sh", f"node{rank}")
        flags = ("--save-dir", f"node{rank}", *flags)
        return processes.start(*hosts.on(rank), *script, *flags, env=settings | (env or {}))

    return start


def test_each_host_finds_the_interface_that_routes_to_the_other(start_node, unbroken, tmp_path):
    node1 = start_node(1)
    node1.wait_for("waiting for rank 0")
    for rank, node in enumerate(finish([start_node(0), node1])):
        route = f"{ADDRESSES[rank]} routes to {ADDRESSES[1 - rank]}"
        assert f"network interface: {CABLES[rank]} ({route})" in node.stdout
        assert_same_state(tmp_path / f"node{rank}", unbroken)


def test_an_interface_that_the_user_names_is_used(start_node):
    nodes = [
        start_node(0, "--max-update", 1, "--socket-ifname", "cable"),
        start_node(1, "--max-update", 1, env={"NCCL_SOCKET_IFNAME": "^lo"}),
    ]
    finish(nodes)
    assert "interface: cable0 (named by --socket-ifname cable)" in nodes[0].stdout
    assert "interface: cable10 (named by NCCL_SOCKET_IFNAME=^lo)" in nodes[1].stdout


def test_an_interface_that_leads_nowhere_stops_both_hosts(start_node):
    flags = ("--socket-ifname", "docker0", "--startup-timeout", 5)
    for node in finish([start_node(rank, *flags) for rank in (0, 1)], 4):
        assert "gloo cannot connect the ranks" in node.stderr


def test_ipv6(hosts, start_node, tmp_path):
    for host, cable in enumerate(CABLES):
        hosts.run(host, f"ip address flush dev {cable}")
        hosts.run(host, f"ip address add 2001:db8::{host + 1}/64 dev {cable} nodad")
    env = {"MTDIST_NODE0_ADDRESS": "2001:db8::1"}
    finish([start_node(rank, "--max-update", 1, env=env) for rank in (0, 1)])
    assert records(tmp_path / "node1", "start")[0]["interface"] == CABLES[1]


def test_the_run_outlasts_a_cut_cable(hosts, start_node, unbroken, tmp_path):
    stalling = inject(step="hang", at_updates=[12], once=True)
    nodes = [start_node(r, "--peer-timeout", 5, env=stalling if r else None) for r in (0, 1)]
    nodes[1].wait_for("hanging")
    hosts.run(1, f"ip link set {CABLES[1]} down")
    for node in nodes:
        node.wait_for(r"lost .*\(silent for 5 s\)")
    hosts.run(1, f"ip link set {CABLES[1]} up")
    finish(nodes)
    assert_same_state(tmp_path / "node1", unbroken)

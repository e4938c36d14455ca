"""The cluster's rules that need no process: interface names, placement and blame."""

import pytest

from mtdist import ClusterError, ConfigError
from mtdist.cluster.interfaces import choose_interface, matching_names
from mtdist.cluster.ladder import Ladder, nccl_failure_in
from mtdist.cluster.messages import Ended, Exit, Ready, Restart
from mtdist.cluster.placement import Placement, place_ranks
from mtdist.config.cluster import ClusterConfig
from tests.support.faults.fake_nccl import SYSTEM_ERROR, WATCHDOG_ABORT


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("eth", ["eth1", "eth10"]),
        ("eth1", ["eth1"]),
        ("=eth", []),
        ("ib,eth10", ["ib0", "eth10"]),
        ("^lo,docker,eth1", ["ib0"]),
        ("^=lo,docker,eth1", ["docker0", "eth10", "ib0"]),
    ],
)
def test_interface_patterns(pattern, expected):
    assert matching_names(pattern, ["lo", "docker0", "eth1", "eth10", "ib0"]) == expected


def test_a_name_that_matches_nothing_lists_the_interfaces():
    with pytest.raises(ConfigError, match=r"nosuch0 matches nothing.*lo \(127.0.0.1"):
        choose_interface("nosuch0", "127.0.0.1")


REMOTE = {"distributed_init_method": "tcp://node0:1", "distributed_world_size": 8}


@pytest.mark.parametrize(
    ("options", "gpus", "expected"),
    [
        ({}, 0, Placement(1, range(1), 1)),
        ({}, 4, Placement(4, range(4), 4)),
        ({"distributed_world_size": 3}, 0, Placement(3, range(3), 3)),
        ({"distributed_world_size": 8}, 1, Placement(1, range(1), 8)),
        (REMOTE | {"distributed_rank": 4}, 4, Placement(8, range(4, 8), 8)),
        (REMOTE | {"distributed_rank": 7}, 4, Placement(8, range(7, 8), 8)),
        (REMOTE | {"nprocs_per_node": 1}, 4, Placement(8, range(1), 8)),
        (REMOTE, 0, Placement(8, range(1), 8)),
    ],
)
def test_placement(options, gpus, expected):
    assert place_ranks(ClusterConfig(**options), gpus) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SYSTEM_ERROR, "NCCL error: unhandled system error"),
        (WATCHDOG_ABORT, "NCCL error: remote process exited"),
        ("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(", "[Rank 0] Watchdog"),
        ("[PG ID 0] watchdog thread terminated with exception: CUDA error: illegal access", None),
        ("Segmentation fault", None),
    ],
)
def test_nccl_is_recognised_by_its_own_words(text, expected):
    found = nccl_failure_in(text)
    assert found is None if expected is None else found.startswith(expected)


def outcomes(*causes, **facts):
    return {
        rank: Ended(cause=cause, detail=cause, connected=True, **facts)
        for rank, cause in enumerate(causes)
    }


@pytest.mark.parametrize(
    ("causes", "verdict", "rung"),
    [
        (("finished", "finished"), Exit, "nccl"),
        (("backend", "error"), Exit, "nccl"),
        (("backend", "lost"), Restart, "nccl"),
        (("backend", "killed"), Restart, "nccl"),
        (("aborted", "backend"), Restart, "nccl-socket"),
        (("finished", "backend"), Restart, "nccl-socket"),
    ],
)
def test_a_cause_outranks_its_symptoms(causes, verdict, rung):
    ladder = Ladder(ClusterConfig(), world_size=2)
    assert type(ladder.after(outcomes(*causes))) is verdict
    assert ladder.rung == rung


def test_a_new_checkpoint_earns_new_restarts():
    ladder = Ladder(ClusterConfig(max_restarts=2), world_size=1)
    verdicts = [ladder.after(outcomes("killed", saved=s)) for s in (0, 0, 1, 0, 0)]
    assert list(map(type, verdicts)) == [Restart] * 4 + [Exit]


@pytest.mark.parametrize(
    ("backend", "has_gpu", "stops"),
    [("auto", False, False), ("auto", True, True), ("nccl", False, True), ("gloo", True, False)],
)
def test_no_fallback_stops_only_where_nccl_was_to_be_expected(backend, has_gpu, stops):
    ladder = Ladder(ClusterConfig(distributed_backend=backend, no_fallback=True), world_size=2)
    workers = {0: Ready(has_gpu=has_gpu, why_no_nccl="it has none", store_port=1)}
    if stops:
        with pytest.raises(ClusterError, match="NCCL cannot start on rank 0: it has none"):
            ladder.fit_to(workers)
    else:
        ladder.fit_to(workers)
        assert ladder.rung == "gloo"

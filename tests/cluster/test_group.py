import json
import math
import sys
from pathlib import Path

import pytest

from mtdist.cluster.bandwidth import Measurement, format_table
from mtdist.cluster.group import Group
from tests.support.processes import Processes


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What three real ranks saw, which must be the same for all of them."""
    program, env = Path(__file__).with_name("group_program.py"), {"GLOO_SOCKET_IFNAME": "lo"}
    with Processes(tmp_path_factory.mktemp("group")) as processes:
        ranks = [processes.start(sys.executable, program, rank, env=env) for rank in range(3)]
        first, *others = (json.loads(rank.finish().stdout.splitlines()[-1]) for rank in ranks)
    assert others == [first, first]
    return first


def test_small_values_take_one_round(results):
    values = [{"sample_size": 10 * r, "loss": loss} for r, loss in enumerate([0.1, math.inf, None])]
    assert results["small"] == {"values": values, "rounds": 1}


def test_there_is_no_size_limit(results):
    assert results["uneven"] == {"values": ["tiny", "ü" * 2**20, ""], "rounds": 2}
    expected = [["x" * (size + rank) for rank in range(3)] for size in range(1000, 1012)]
    assert results["around the slot"] == expected


def test_ranks_that_are_out_of_step_are_told(results):
    assert "out of step" in results["out of step"]


def test_all_reduce_is_measured_and_checked(results):
    measurement = Measurement(**results["measurement"])
    assert (measurement.size_bytes, measurement.wrong, measurement.world_size) == (4096, 0, 3)
    assert measurement.seconds > 0


def test_one_process_accepts_just_what_several_do():
    assert Group().all_gather_list({"sizes": (1, 2)}) == [{"sizes": [1, 2]}]
    with pytest.raises(TypeError):
        Group().all_gather_list(object())


@pytest.mark.parametrize(("ranks", "busbw"), [(2, "0.1000"), (4, "0.1500")])
def test_the_table_follows_nccl_tests(ranks, busbw):
    row = format_table([Measurement(2_000_000, 0.02, 3, ranks)])[-1]
    assert row.split() == ["2000000", "500000", "float", "sum", "20000.0", "0.1000", busbw, "3"]

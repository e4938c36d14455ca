import json
import math
import sys
from pathlib import Path

import pytest

from mtdist.cluster.worker.bandwidth import Case, Measurement, format_table_row
from mtdist.cluster.worker.group import Group
from tests.support.processes import Processes


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return the results of three real ranks, which must be the same for all of them."""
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


def test_numbers_on_the_device_travel_with_a_small_value_in_one_wait(results):
    for found, size, waits in zip(results["with numbers"], (1, 2000), (1, 2), strict=True):
        values = [["x" * size * rank, [rank / 3, math.inf]] for rank in range(3)]
        assert found == {"values": values, "waits": waits}


def test_an_absurd_length_is_refused_by_all(results):
    assert "offered 10,002 bytes" in results["absurd"]


def test_ranks_that_are_out_of_step_are_told(results):
    assert "out of step" in results["out of step"]


def test_every_collective_type_and_reduction_checks_out(results):
    assert len(results["wrong"]) == 2 * (2 * (8 * 5 - 4) + 2 * 8)
    assert {name: wrong for name, wrong in results["wrong"].items() if wrong} == {}


def test_the_check_notices_a_collective_that_does_nothing(results):
    assert all(results["wrong when idle"].values())
    assert len(results["wrong when idle"]) == 4


def test_one_process_accepts_just_what_several_do():
    assert Group().all_gather_list({"sizes": (1, 2)}) == [{"sizes": [1, 2]}]
    with pytest.raises(TypeError):
        Group().all_gather_list(object())


@pytest.mark.parametrize(
    ("collective", "ranks", "row"),
    [
        ("all_reduce", 2, "2000040 500010 float sum -1 20000.0 0.1000 0.1000 3"),
        ("all_reduce", 4, "2000040 500010 float sum -1 20000.0 0.1000 0.1500 3"),
        ("all_gather", 2, "2000032 250004 float none -1 20000.0 0.1000 0.0500 3"),
        ("reduce_scatter", 4, "2000000 125000 float sum -1 20000.0 0.1000 0.0750 3"),
        ("broadcast", 4, "2000040 500010 float none 0 20000.0 0.1000 0.1000 3"),
    ],
)
def test_the_table_follows_nccl_tests(collective, ranks, row):
    assert (
        format_table_row(Measurement(Case(collective, 2_000_040, ranks), 0.02, 3)).split()
        == row.split()
    )

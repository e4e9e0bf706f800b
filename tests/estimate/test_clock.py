"""The model's arithmetic, on events that are few enough to time by hand."""

import pytest

from mc2.estimate.clock import elapsed_us, matmul_us, with_free_link
from mc2.estimate.events import Kernel, Matmul, Operator, Transfer, Wait
from mc2.estimate.machines import MACHINES, Collective

LINK = Collective(fixed=10, per_mib=5)
ROUND = MACHINES["a3"]._replace(memory_gb_s=1, launch_us=0, gather=LINK, scatter=LINK, all_to_all=LINK)
GATHER = Transfer("gather", 7 * 2**20, "first")  # 8 MiB on 8 ranks: 50 us


def kernel(us):
    return Kernel(us * 1000, is_copy=False)


@pytest.mark.parametrize(
    ("events", "changes", "us"),
    [
        ([GATHER, Wait(0), kernel(30)], {}, 80),
        ([GATHER, kernel(30), Wait(0)], {}, 50),
        ([kernel(30), GATHER], {}, 80),
        ([GATHER, kernel(70), Wait(0)], {"launch_us": 3}, 73),
        ([GATHER, kernel(70), Wait(0)], {"gather": Collective(10, 5, compute_per_mib=2)}, 86),
        ([GATHER, Wait(0), kernel(70)], {"gather": Collective(10, 5, compute_per_mib=2)}, 120),
        ([GATHER, GATHER, kernel(100)], {}, 100),
        ([GATHER, GATHER, kernel(100)], {"one_queue": True}, 150),
        ([GATHER, GATHER._replace(communicator="second")], {}, 90),
    ],
)
def test_streams(events, changes, us):
    assert elapsed_us(events, ROUND._replace(**changes), 8) == pytest.approx(us)


def test_a_smaller_group_has_fewer_links_of_a_mesh_and_all_of_a_switch():
    assert elapsed_us([GATHER], ROUND, 2) == 50
    assert elapsed_us([GATHER], ROUND._replace(mesh=True), 2) == 10 + 7 * 40
    assert elapsed_us([GATHER, Wait(0), kernel(30)], with_free_link(ROUND), 2) == 30


def test_an_operator_hides_a_share_of_its_shorter_part():
    matmul = Matmul(1, 100, 100, 50, item_size=1)  # 20 us, by its bytes
    assert elapsed_us([Operator(matmul, GATHER)], ROUND, 8) == pytest.approx(70 - 0.8 * 20)
    assert elapsed_us([Operator(matmul, GATHER)], ROUND._replace(operators_hide=0), 8) == pytest.approx(70)
    # A transfer beside it adds its bytes, and on the operator's own communicator also its fixed part.
    for communicator, us in (("second", 94), ("first", 104)):
        events = [GATHER._replace(communicator=communicator), Operator(matmul, GATHER), Wait(0)]
        assert elapsed_us(events, ROUND, 8) == pytest.approx(us)


def test_a_matmul_pays_for_its_whole_last_wave():
    a2, one_wave = MACHINES["a2"], Matmul(1, 24 * 128, 8192, 256, item_size=2)
    assert matmul_us(one_wave, a2._replace(memory_gb_s=1e9)) == pytest.approx(2 * 24 * 128 * 8192 * 256 / 280e6)
    # Half a wave is best done in half tiles, at 0.9 of the rate.
    half = matmul_us(one_wave._replace(m=12 * 128), a2._replace(memory_gb_s=1e9))
    assert half == pytest.approx(24 * 128 * 8192 * 256 / 280e6 / 0.9)


@pytest.mark.parametrize(
    ("machine", "published", "tolerance"),
    [
        ("h100", [(69, 208, 729), (70, 201, 722), (76, 221, 764)], 0.04),
        ("a100", [(135, 352, 1217), (123, 327, 1150), (114, 348, 1198)], 0.06),
        ("a3", [(161, 298, 1100), (179, 375, 1336), (98, 412, 1699)], 0.37),
    ],
)
def test_the_collectives_follow_the_tables_that_the_manual_cites(machine, published, tolerance):
    for collective, times in zip(("gather", "scatter", "all_to_all"), published, strict=True):
        transfers = [Transfer(collective, mib * 2**20 * 7 / 8, "") for mib in (16, 64, 256)]
        assert [elapsed_us([each], MACHINES[machine], 8) for each in transfers] == pytest.approx(times, rel=tolerance)

"""A job's real layers, run as one rank with no memory and no peers."""

import pytest

from mc2.estimate import dry_run
from mc2.estimate.events import Matmul, Operator, Transfer
from mc2.estimate.machines import MACHINES
from tests.support.estimates import apart, job, times

pytestmark = pytest.mark.megatron


def work_of(events):
    """The multiplications, wherever they are made."""
    matmuls = [event.matmul if isinstance(event, Operator) else event for event in events]
    return sum(each.batch * each.m * each.k * each.n for each in matmuls if isinstance(each, Matmul))


def bytes_of(events):
    transfers = [event.transfer if isinstance(event, Operator) else event for event in events]
    return sum(each.bytes for each in transfers if isinstance(each, Transfer))


@apart
def test_every_path_does_the_layers_own_multiplications_and_moves_its_bytes():
    weights = 8192 * (10240 + 8192 + 3 * 28672) // 8
    one_transfer = 4096 * 8192 * 2 * 7 // 8
    for frozen, passes, transfers in ((False, 3, 10), (True, 2, 8)):
        case, a2 = job("llama2-70b", 8, 4096, frozen), MACHINES["a2"].device
        traces = [dry_run.stock_trace(case, a2), dry_run.mc2_trace(case, a2)]
        for schedule in ("auto", "direct", "collective", "chunked", "serial"):
            traces.append(dry_run.mc2_trace(case.with_settings(backend="pipelined", schedule=schedule), a2))
        for events, _ in traces:
            assert work_of(events) == passes * 4096 * weights
            assert bytes_of(events) == pytest.approx(transfers * one_transfer)


@apart
def test_stocks_times_stay_those_that_the_manual_was_written_with():
    """The model is the yardstick for mc2's rules, so it must not move unseen."""
    trainable = {"a2": (12755, 10096), "a3": (11638, 9422), "a100": (13868, 11804), "h100": (5566, 4235)}
    frozen = {"a2": (38896, 27152), "a3": (35039, 25325), "a100": (39336, 29852), "h100": (16999, 11210)}
    for expected, case in ((trainable, (4096, False)), (frozen, (16384, True))):
        for machine, pair in expected.items():
            found = times("llama2-70b", machine, 8, *case)
            assert (found.stock, found.free_link) == pytest.approx(pair, rel=0.01)  # Megatron 0.12 has one add fewer

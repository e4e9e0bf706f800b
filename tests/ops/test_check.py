"""--mc2-check."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.core import collectives
from mc2.core.log import logger
from tests.support import npu_double
from tests.support.pool import device, on_ranks
from tests.support.unsharded import Case, Trace, within_limits


@on_ranks(2, 8, cpu_only=True)
@pytest.mark.parametrize(("kind", "fault"), [("row", "average"), ("row", "swap"), ("column", "swap")])
def test_a_wrong_operator_stops_every_rank(kind, fault):
    mc2.turbo_config.check = 1
    case = within_limits(kind, group=dist.new_group())
    message = rf"backend ascend differs .* {4 * dist.get_world_size()}x256x256 bfloat16 .* relative error of up to \d"
    with npu_double.installed(fault=fault), pytest.raises(RuntimeError, match=message):
        case.forward()


@on_ranks(2, cpu_only=True)
def test_a_fault_that_shows_only_in_backward_is_caught():
    mc2.turbo_config.check = 1
    case = within_limits("column", trains="x", group=dist.new_group())
    with npu_double.installed(fault="average"):
        out = case.forward()
        with pytest.raises(RuntimeError, match="matmul_reduce_scatter"):
            out.backward(case.grad)


@on_ranks(2, 8)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_cancellation_and_overflow_raise_no_false_alarm(dtype):
    mc2.turbo_config.update(check=100, schedule="direct", chunks=3)
    torch.manual_seed(0)
    common, w = torch.randn(16, 64), torch.randn(64, 3)
    torch.manual_seed(dist.get_rank() + 1)
    own = torch.randn(16, 64)
    cancelling = (-1) ** dist.get_rank() * common + own / 100
    for x in (own, common, cancelling, own * 1e-6, own * 3e3, own * 0, own / (own > -2)):
        for operation in (mc2.all_gather_matmul, mc2.matmul_reduce_scatter):
            operation(x.to(device(), dtype), w.to(device(), dtype), None)
    assert [entry.calls for entry in mc2.report()] == [7, 7]


@on_ranks(2)
@pytest.mark.parametrize("difference", ["rows", "dtype", "chunks"])
def test_ranks_that_disagree_all_stop_before_the_transfer(difference):
    odd = dist.get_rank() == 1
    mc2.turbo_config.update(check=1, chunks=3 if odd and difference == "chunks" else 2)
    case = Case(
        "column",
        rows=5 if odd and difference == "rows" else 4,
        dtype=torch.float16 if odd and difference == "dtype" else torch.float32,
        group=dist.new_group(),
    )
    with pytest.raises(RuntimeError, match=r"ranks disagree .* rank 0 has .* rank 1 has"):
        case.forward()


@on_ranks(2)
def test_only_the_first_calls_of_each_shape_cost_anything():
    group = dist.new_group()

    def transfers(rows):
        with Trace() as trace:
            Case("row", rows=rows, group=group).forward()
        return len(trace.sent)

    assert transfers(4) == 1
    mc2.turbo_config.check = 2
    assert [transfers(rows) > 1 for rows in (4, 4, 4, 5, 4)] == [True, True, False, True, False]


@on_ranks(2, cpu_only=True)
def test_a_wrong_gather_in_backward_is_caught():
    def swapped(out, shard, group, async_op=False, real=collectives.all_gather):
        return real(out, -shard if async_op else shard, group, async_op)

    mc2.turbo_config.check = 1
    case = Case("column", k=5)
    out = case.forward()
    message = r"differs from the reference for all_gather 24x5 .* the gathered rows differ"
    with mock.patch.object(collectives, "all_gather", swapped), pytest.raises(RuntimeError, match=message):
        out.backward(case.grad)


@on_ranks(2)
def test_a_check_that_passes_says_so_once():
    mc2.turbo_config.check = 2
    with mock.patch.object(logger, "handle") as handle:
        for kind in ("column", "row"):
            Case(kind, k=11).check()
    said = [call.args[0].getMessage().partition(".")[0] for call in handle.call_args_list]
    assert said == ["--mc2-check passed its first call"] * (dist.get_rank() == 0)

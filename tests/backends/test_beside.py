"""Side tensors beside the fused operators, and the second communicator that carries them."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends.ascend import beside
from mc2.core.call import GATHER, SCATTER
from mc2.ops.operands import parallel_context
from mc2.ops.operations import product
from tests.support import fake_npu
from tests.support.fake_npu import A2, A3, ASCEND_950
from tests.support.pool import on_ranks
from tests.support.unsharded import assert_same, integers, within_limits

both = pytest.mark.parametrize("kind", ["column", "row"])
GROUPS = dist.distributed_c10d._world.pg_map


def check_with_a_side_tensor(case):
    whole, group = integers(*case._x.shape[:-1], 3), case.group
    own = whole.split(case.sizes or len(whole) // group.size())[group.rank()]
    if case.kind == "column":
        op, sent, expected = GATHER, own, whole
    else:
        op, sent, expected = SCATTER, whole * (group.rank() + 1), own * sum(range(group.size() + 1))
    parallel = parallel_context(group, case.sizes)
    with torch.no_grad():
        out, _, (moved,) = product(op, case.x, case.weight.t(), parallel, side_tensors=[sent.to(case.x)])
    assert_same(out + case.bias, case.expected)
    assert_same(moved, expected)


@on_ranks(2, cpu_only=True)
@both
@pytest.mark.parametrize(("soc", "rows"), [(A2, 2), (A3, [5, 4]), (ASCEND_950, 2)])
def test_a_side_tensor_is_in_flight_during_the_operator(kind, soc, rows):
    case, before = within_limits(kind, rows=rows), len(GROUPS)
    with fake_npu.installed(soc) as fake:
        case.check(case.forward())
        assert len(GROUPS) == before  # a job with no adapter gets no second communicator
        fake.transfers_beside.clear()
        mc2.report(reset=True)
        for _ in range(2):
            check_with_a_side_tensor(case)
    assert fake.transfers_beside == [1, 1]
    assert [options.hccl_config for options in fake.group_options] == [{"hccl_buffer_size": 16}]
    assert [(entry.k, entry.calls, entry.overlapped) for entry in mc2.report()] == [(256, 2, True), (3, 2, True)]
    assert mc2.report().fused_calls == 2


@on_ranks(2, cpu_only=True)
@both
@pytest.mark.parametrize("mode", ["AIV", "AIV_ONLY"])
def test_the_aiv_mode_on_one_rank_has_all_send_it_first_and_say_so(kind, mode):
    environment = {"HCCL_OP_EXPANSION_MODE": mode if dist.get_rank() else "HOST"}
    with fake_npu.installed() as fake, mock.patch.dict(os.environ, environment):
        check_with_a_side_tensor(within_limits(kind))
    assert (fake.transfers_beside, fake.group_options) == ([0], [])
    assert mc2.report().summary.startswith("1 of 2 transfers were overlapped")
    assert f"HCCL_OP_EXPANSION_MODE={mode} " in mc2.report().summary


@on_ranks(4, cpu_only=True)
def test_one_group_makes_its_second_communicator_without_the_rest_of_the_job():
    timeout = datetime.timedelta(seconds=77)
    group = dist.new_group([1, 3], timeout)
    dist.new_group([0, 1])  # so the two are in different numbers of groups
    if dist.get_rank() in (1, 3):
        with fake_npu.installed():
            check_with_a_side_tensor(within_limits("column", group=group))
        assert list(GROUPS)[-1]._get_backend(torch.device("cpu")).options._timeout == timeout
    dist.all_reduce(count := torch.ones(1), group=dist.new_group())  # all still give the next group the same name
    assert count == 4


@on_ranks(2, cpu_only=True)
def test_groups_of_the_same_ranks_share_it_until_it_is_destroyed():
    with fake_npu.installed(A3) as fake:
        for group in (dist.new_group(), None):
            check_with_a_side_tensor(within_limits("row", group=group))
        assert len(fake.group_options) == 1
        dist.destroy_process_group(destroyed := list(GROUPS)[-1])
        check_with_a_side_tensor(within_limits("row"))
    assert len(fake.group_options) == 2
    assert list(GROUPS)[-1].group_name != destroyed.group_name


@on_ranks(2, cpu_only=True)
@both
def test_the_check_finds_a_side_tensor_that_arrives_wrong(kind):
    def reversed_rows(call, side_tensor, start=beside.start):
        return start(call, side_tensor.flip(0))

    mc2.turbo_config.check = 2
    with fake_npu.installed():
        check_with_a_side_tensor(case := within_limits(kind))
        with mock.patch.object(beside, "start", reversed_rows), pytest.raises(RuntimeError, match="differs from the"):
            check_with_a_side_tensor(case)

"""The ascend backend, behind a fake torch_npu that refuses what the vendor refuses."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import mc2
from mc2.backends import schedules
from mc2.backends.exchange import COLLECTIVES
from mc2.core.call import GATHER, SCATTER, SharedCall
from mc2.core.config import Settings
from mc2.ops import dispatch
from tests.support import fake_npu
from tests.support.fake_npu import A2, A3, ASCEND_950, FIRST_910
from tests.support.pool import on_ranks
from tests.support.unsharded import LINEAR, paths, restride, within_limits

both = pytest.mark.parametrize("kind", ["column", "row"])


@on_ranks(2, 4, 8, cpu_only=True)
@pytest.mark.parametrize(
    ("kind", "trains", "recompute", "calls"),
    [
        ("column", "xwb", True, [("gather", False)]),
        ("column", "xwb", False, [("gather", True)]),
        ("column", "xb", False, [("gather", False), ("scatter", None)]),
        ("row", "xwb", True, [("scatter", None), ("gather", True)]),
        ("row", "xb", True, [("scatter", None), ("gather", False)]),
    ],
)
def test_the_operators_are_called_and_gather_output_only_when_it_is_used(kind, trains, recompute, calls):
    mc2.turbo_config.all_gather_recomputation = recompute
    with fake_npu.installed() as fake:
        within_limits(kind, trains=trains).check()
    assert fake.calls == calls


@on_ranks(2, cpu_only=True)
def test_no_gathered_output_without_a_backward_pass():
    mc2.turbo_config.all_gather_recomputation = False
    case = within_limits("column")
    with fake_npu.installed() as fake:
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                case.forward()
    assert fake.calls == [("gather", False)] * 2


@on_ranks(2, cpu_only=True)
@both
def test_weight_zero_and_bias_one_gives_ones(kind):
    case = within_limits(kind)
    with fake_npu.installed():
        out = LINEAR[kind](case.x, torch.zeros_like(case.weight), torch.ones_like(case.bias), group=None)
    assert out.eq(1).all()
    assert out._base is None
    assert paths() == {"ascend"}


@on_ranks(2, cpu_only=True)
@both
@pytest.mark.parametrize("layout", ["transposed", "sliced", "offset"])
def test_layouts_are_repaired_on_the_rank_that_has_them(kind, layout):
    case = within_limits(kind, middle=(), trains="xb", dtype=torch.float16)
    x, weight, case.grad = (restride(t, dist.get_rank() and layout) for t in (case.x, case.weight, case.grad))
    with fake_npu.installed():
        case.check(LINEAR[kind](x, weight, case.bias, group=None))
    assert paths() == {"ascend"}


@on_ranks(2, cpu_only=True)
@both
@pytest.mark.parametrize(
    ("changes", "soc", "taken", "reason"),
    [
        ({"dtype": torch.float32}, A2, {"pipelined"}, "not float32"),
        ({"k": 8}, A3, {"ascend", "pipelined"}, "not k = 8"),
        ({"k": 255}, A2, {"ascend", "pipelined"}, "not k = 255"),
        ({}, FIRST_910, {"pipelined"}, "SoC version 104"),
        ({"middle": (0,)}, ASCEND_950, {"reference"}, "empty"),
    ],
)
def test_a_call_outside_the_limits_falls_back_alone(kind, changes, soc, taken, reason):
    with fake_npu.installed(soc):
        within_limits(kind, trains="xb", **changes).check()
    assert paths() == taken
    assert reason in str(mc2.report())


@on_ranks(2, cpu_only=True)
def test_a_large_frozen_vocabulary_falls_back_in_backward_only():
    mc2.turbo_config.backend = "ascend"
    x = torch.ones(1, 256, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.zeros(65536, 256, dtype=torch.bfloat16)
    weight[:3] = 1
    with fake_npu.installed():
        mc2.column_parallel_linear(x, weight, group=None).sum().backward()
    assert x.grad.eq(6).all()
    assert [(entry.backend, entry.k) for entry in mc2.report()] == [("ascend", 256), ("pipelined", 65536)]


@on_ranks(3, cpu_only=True)
@both
def test_three_ranks_fall_back(kind):
    with fake_npu.installed(A3):
        within_limits(kind).check()
    assert paths() == {"pipelined"}


@on_ranks(2, cpu_only=True)
def test_autocast_reaches_the_operators():
    case = within_limits("row", dtype=torch.float32)
    with fake_npu.installed():
        with torch.autocast("cpu", torch.bfloat16):
            out = case.forward()
        case.check(out)
    assert paths() == {"ascend"}


@pytest.mark.parametrize(
    ("soc", "op", "world", "rows", "k", "n", "backend"),
    [
        (A2, GATHER, 16, 8, 256, 8, "pipelined"),
        (A3, GATHER, 16, 8, 256, 8, "ascend"),
        (A3, SCATTER, 32, 8, 65534, 8, "ascend"),
        (A3, SCATTER, 32, 8, 65535, 8, "pipelined"),
        (ASCEND_950, GATHER, 64, 8, 256, 8, "pipelined"),
        (A3, GATHER, 1, 8, 256, 8, "reference"),
        (A3, SCATTER, 8, 2**14, 256, 2**13, "ascend"),
        (A3, SCATTER, 8, 2**15, 256, 2**13, "pipelined"),
        (A3, GATHER, 8, 2**17, 2**13, 8, "ascend"),
        (ASCEND_950, GATHER, 8, 2**17, 2**13, 8, "pipelined"),
    ],
)
def test_auto_on_an_npu_at_sizes_too_large_to_run(soc, op, world, rows, k, n, backend):
    call = SharedCall(op, (rows,) * world, k, n, torch.bfloat16, mock.Mock(type="npu"), mock.Mock())
    with (
        fake_npu.installed(soc),
        mock.patch("torch.distributed.get_backend", return_value="hccl"),
        mock.patch("mc2.core.collectives.share", lambda value, *_: [value]),
    ):
        plan, _ = dispatch.choose(call, Settings())
    assert plan.backend == backend
    # Past one machine HCCL's all-to-all goes in stages, so no default uses it.
    assert backend != "pipelined" or schedules.exchange(call, plan).means == COLLECTIVES


@on_ranks(4, cpu_only=True)
def test_overlapping_groups_agree_on_who_has_the_one_communicator_of_an_a2():
    rank = dist.get_rank()
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])

    def path_on(group):
        mc2.report(reset=True)
        within_limits("row", group=group).check()
        return paths()

    with fake_npu.installed(A2):
        assert rank not in (0, 1) or path_on(first) == {"ascend"}
        assert rank not in (1, 2) or path_on(second) == {"pipelined"}  # rank 2 has seen no other group
        assert rank not in (0, 1) or path_on(first) == {"ascend"}
        dist.barrier()
        dist.destroy_process_group(first)
        assert path_on(dist.new_group()) == {"ascend"}
    with fake_npu.installed(A3):
        assert path_on(dist.new_group()) == path_on(dist.new_group()) == {"ascend"}


@on_ranks(2, cpu_only=True)
def test_the_communicators_name_is_asked_for_every_time():
    with fake_npu.installed() as fake:
        within_limits("row").check()
        fake.generation += 1
        within_limits("row").check()
    assert len(fake.calls) == 4


@on_ranks(2, cpu_only=True)
def test_a_forced_backend_without_torch_npu_says_so():
    with mock.patch.dict(sys.modules, torch_npu=None), pytest.raises(RuntimeError, match="needs torch_npu"):
        within_limits("row").forward()


@on_ranks(2, cpu_only=True)
def test_decisions_are_remembered_within_a_bound_for_the_same_settings_and_without_the_group():
    group, w = dist.new_group(), torch.ones(256, 8, dtype=torch.bfloat16)

    def gather(rows, group):
        mc2.all_gather_matmul(w.new_ones(rows, 256), w, group)

    with fake_npu.installed() as fake, mock.patch.object(dispatch, "_MOST_REMEMBERED", 3):
        mc2.turbo_config.backend = "ascend"
        with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
            for rows in (1, 2, 1, 2):
                gather(rows, group)
        assert (choose.call_count, len(fake.calls), mc2.report(reset=True).fused_calls) == (2, 4, 4)
        with mc2.turbo_config.override(backend="reference"):
            gather(1, group)
        assert paths() == {"reference"}
        for rows in range(1, 9):
            gather(rows, group)
            assert len(dispatch._decided_before) <= 3
        assert not any(isinstance(leaf, dist.ProcessGroup) for leaf in tree_leaves([*dispatch._decided_before]))
    dist.destroy_process_group(group)

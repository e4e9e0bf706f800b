"""The two operations: schedules, properties over many inputs, and bad input."""

import contextlib
import itertools
import random
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support.pool import device, on_ranks
from tests.support.strict_transport import accelerator_branches
from tests.support.unsharded import (
    LINEAR,
    OPERATION,
    Case,
    Trace,
    assert_same,
    integers,
    restride,
)


@on_ranks(1, 2, 3, 4, 5)
@pytest.mark.parametrize("seed", range(3))
def test_any_shape_skew_stride_dtype_schedule_and_set_of_gradients(seed):
    shared, own = random.Random(seed), random.Random(f"{seed}/{dist.get_rank()}")
    dtypes = [torch.float32, torch.bfloat16, torch.float16] + [torch.float64] * (device().type != "npu")
    for trial in range(60):
        case = Case(
            shared.choice(["column", "row"]),
            rows=shared.choice([0, 1, 2, 3, 7, *[shared.choices([0, 0, 1, 2, 7], k=dist.get_world_size())] * 3]),
            middle=shared.choice([(), (1,), (2,), (0,), (2, 2)]),
            k=shared.choice([0, 1, 2, 5, 16, 17]),
            n=shared.choice([0, 1, 2, 3, 8, 9]),
            dtype=shared.choice(dtypes),
            trains="".join(role for role in "xwb" if shared.random() < 0.7),
            bias=shared.random() < 0.7,
            seed=trial,
        )
        mc2.turbo_config.update(
            backend=shared.choice(["auto", "pipelined", "pipelined", "reference"]),
            schedule=shared.choice(["auto", "direct", "collective", "chunked", "features", "serial"]),
            chunks=shared.choice([None, 1, 2, 3, 5, 64]),
            all_gather_recomputation=shared.random() < 0.5,
            check=shared.choice([0, 0, 1]),
        )
        # Strides differ from rank to rank, so a path that depended on them would hang.
        x, weight, case.grad = (
            restride(tensor, own.choice(["plain", "transposed", "sliced", "offset"]))
            for tensor in (case.x, case.weight, case.grad)
        )
        case.check(LINEAR[case.kind](x, weight, case.bias, group=case.group, sizes=case.sizes))


@on_ranks(2, 3, cpu_only=True)
@pytest.mark.parametrize("kind", OPERATION)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("schedule", ["direct", "collective", "chunked", "features", "serial"])
def test_the_operations_have_no_autograd_and_leave_their_inputs_alone(kind, dtype, schedule):
    mc2.turbo_config.update(schedule=schedule, chunks=2)
    case = Case(kind, bias=False, dtype=dtype, trains="xw" if dtype.is_floating_point else "")
    before = case.x.clone()
    out = OPERATION[kind](case.x, case.weight.t(), None)
    OPERATION[kind](case.x * 2, case.weight.t(), None)  # must not reuse the first result's memory
    assert_same(out, case.expected)
    assert_same(case.x, before)
    assert out.dtype == dtype
    assert not out.requires_grad


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("schedule", ["collective", "direct"])
def test_a_gather_multiplies_its_own_rows_before_the_peer_has_sent_any(schedule):
    class TellPeerAfterMatmul(Trace):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if self.events.count("matmul") == 1 and not told:
                told.append(dist.isend(torch.ones(1), 1))
            return result

    told, case = [], Case("column")
    mc2.turbo_config.update(schedule=schedule)
    if dist.get_rank() == 0:
        with TellPeerAfterMatmul():
            out = case.forward()
        told[0].wait()
    else:
        dist.recv(torch.zeros(1), 0)
        out = case.forward()
    case.check(out)


@on_ranks(4)
@pytest.mark.parametrize(
    ("schedule", "branches"), [*itertools.product(["collective", "direct"], ["cpu", "cuda"]), ("serial", "cpu")]
)
def test_a_scatter_sums_in_fp32(schedule, branches):
    if schedule == "serial" and device().type != "cpu":
        pytest.skip("on an accelerator this is the library's reduce-scatter, as in stock")
    mc2.turbo_config.schedule = schedule
    x = torch.full((4, 1), [256.0, 1, 1, 0][dist.get_rank()])
    x = x.to(device(), torch.bfloat16)
    with accelerator_branches(branches) if x.is_cpu else contextlib.nullcontext():
        total = mc2.matmul_reduce_scatter(x, x.new_ones(1, 1), None).item()
    # In bf16, 256 + 1 is 256. An accelerator rounds its peers' sum before it adds its own term.
    own_comes_last = branches != "cpu" or not x.is_cpu
    assert total == (256 if own_comes_last and dist.get_rank() in (1, 2) else 258)


@on_ranks(4)
@pytest.mark.parametrize("schedule", ["direct", "collective"])
def test_two_runs_give_the_same_bits(schedule):
    mc2.turbo_config.update(backend="pipelined", schedule=schedule, chunks=3)
    torch.manual_seed(dist.get_rank())
    x, w = torch.randn(64, 2, 40).to(device()), torch.randn(40, 24).to(device())
    for operation in OPERATION.values():
        first = operation(x, w, None)
        assert all(torch.equal(operation(x, w, None), first) for _ in range(5))


@on_ranks(2)
def test_bad_input_fails_on_every_rank_before_anything_is_sent():
    x, w, world = integers(4, 2, 8).float().to(device()), integers(6, 8).float().to(device()), dist.group.WORLD
    bad_calls = [
        (lambda: mc2.row_parallel_linear(x[:3], w, group=world), ValueError, "length 3 .* group size 2"),
        (lambda: mc2.matmul_reduce_scatter(x[:3], w.t(), world), ValueError, "length 3 .* group size 2"),
        (lambda: mc2.all_gather_matmul(x, w, world), ValueError, r"\(4, 2, 8\) .* \(6, 8\)"),
        (lambda: mc2.all_gather_matmul(x[0, 0], w.t(), world), ValueError, r"shape \(8,\)"),
        (lambda: mc2.column_parallel_linear(x, w[None], group=world), ValueError, r"\(1, 6, 8\)"),
        (lambda: mc2.column_parallel_linear(x.half(), w, group=world), TypeError, "float16 .*float32"),
        (lambda: mc2.column_parallel_linear(x.bool(), w.bool(), group=world), TypeError, "real dtype"),
        (lambda: mc2.column_parallel_linear(x, w.to("meta"), group=world), ValueError, "one device"),
        (lambda: mc2.column_parallel_linear(x, w, w[0], group=world), ValueError, r"shape \(6,\)"),
        (lambda: mc2.row_parallel_linear(x, w, w[:, 0].half(), group=world), TypeError, "bias is torch.float16"),
        (lambda: mc2.all_gather_matmul(x, w.t(), dist.GroupMember.NON_GROUP_MEMBER), ValueError, "belongs to"),
    ]
    with Trace() as trace:
        for call, error, message in bad_calls:
            with pytest.raises(error, match=message):
                call()
    assert not trace.sent
    Case("row").check()


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8])
def test_an_npu_refuses_what_hccl_cannot_sum(dtype):
    class OnNpu(torch.Tensor):
        device = types.SimpleNamespace(type="npu")

    x = torch.ones(2, 2, dtype=dtype).as_subclass(OnNpu)
    with mock.patch.object(torch, "is_autocast_enabled", return_value=False):
        for operation in (*OPERATION.values(), mc2.matmul_all_reduce):
            with pytest.raises(TypeError, match=f"HCCL cannot sum {dtype}. On an NPU, use float32"):
                operation(x, x, None)

"""The rule that cuts a call on an accelerator. Its modelled speed is held in tests/estimate."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends import schedules
from mc2.core.call import ALL_REDUCE, GATHER, LOOKUP, MATMUL, SCATTER, SERIAL, SharedCall
from mc2.core.config import Settings
from tests.support import fake_npu, strict_transport
from tests.support.pool import on_ranks
from tests.support.unsharded import Case, assert_same


@contextlib.contextmanager
def imitating(device_type):
    with fake_npu.installed() if device_type == "npu" else contextlib.nullcontext(), strict_transport.on(device_type):
        yield


def call_of(op, tokens, k, n, device="cuda", world=8, **facts):
    shards = (tokens if op == ALL_REDUCE else tokens // world,) * world
    return SharedCall(op, shards, k, n, torch.bfloat16, SimpleNamespace(type=device), None, **facts)


@pytest.mark.parametrize(
    ("call", "schedule"),
    [
        (call_of(GATHER, 4096, 8192, 7168), "features"),
        (call_of(SCATTER, 4096, 3584, 8192), "features"),
        (call_of(SCATTER, 4096, 3584, 8192, "npu"), "features"),
        (call_of(GATHER, 4096, 8192, 7168, "npu"), "collective"),  # CANN would copy a column layer's weight
        (call_of(SCATTER, 4096, 7168, 8192, "npu", is_backward=True), "chunked"),
        (call_of(GATHER, 16384, 8192, 1280, quantized=torch.int8), "collective"),
        (call_of(GATHER, 16384, 8192, 4000, compute="cross_entropy"), "collective"),
        (call_of(ALL_REDUCE, 4096, 3584, 8192), "collective"),
        (call_of(GATHER, 512, 4096, 768), "serial"),
        (call_of(SCATTER, 4096, 128, 8192), "serial"),
        (call_of(SCATTER, 1024, 4096, 4096, compute=LOOKUP), "serial"),
        (call_of(SCATTER, 16384, 7168, 8192, has_overlapped_work=True, is_backward=True), "serial"),
    ],
)
def test_the_default_follows_from_the_shape(call, schedule):
    for settings in (Settings(), Settings(backend="pipelined")):
        plan = schedules.plan_for(call, settings)
        assert plan.schedule == schedule
        assert bool(schedules.why_exposed(call, plan, settings)) == (plan == SERIAL and not call.has_overlapped_work)


def test_the_piece_that_stays_exposed_is_the_smallest_where_the_matmul_is_the_longer():
    gather, scatter = call_of(GATHER, 16384, 8192, 7168), call_of(SCATTER, 16384, 7168, 8192)
    rising, falling = (schedules.weights(call, schedules.plan_for(call, Settings())) for call in (gather, scatter))
    assert rising[0] < rising[-1] and falling[0] > falling[-1]
    assert sum(rising) == sum(falling) == 8192
    assert not any(size % 256 for size in rising + falling)


def test_any_shape_is_cut_into_as_many_pieces_as_were_asked_for():
    draw = random.Random(0)
    for _ in range(400):
        op, world, chunks = draw.choice([GATHER, SCATTER, ALL_REDUCE]), draw.randint(2, 9), draw.choice([2, 3, 7, 300])
        rows, k, n = (draw.choice([1, 2, 5, 63, 257, 4099]) for _ in range(3))
        call = call_of(
            op, rows * world, k, n, draw.choice(["cuda", "npu"]), world, compute=draw.choice([MATMUL, LOOKUP])
        )
        schedule = draw.choice(["auto", "collective", "chunked", "features"])
        plan = schedules.plan_for(call, Settings(schedule=schedule, chunks=chunks))
        total = (k if op == GATHER else n) if plan.schedule == "features" else call.shards[0]
        sizes = schedules.weights(call, plan)
        assert (plan.chunks, sum(sizes), len(sizes)) == (chunks, total, min(chunks, total)) and min(sizes) > 0


@on_ranks(2, 4, cpu_only=True)
@pytest.mark.parametrize("kind", ["column", "row"])
def test_where_cutting_cannot_pay_an_accelerator_makes_stocks_own_calls(kind):
    with strict_transport.on("cuda", piece_rows=None) as transport:
        Case(kind).check()
    kinds = {name.split("_")[1]: count for name, count in transport.counts.items()}
    assert kinds == {"gather": 2 if kind == "column" else 1, "scatter": 1}


@on_ranks(3, cpu_only=True)
@pytest.mark.parametrize("device_type", ["cuda", "npu"])
@pytest.mark.parametrize("main_grad_dtype", [torch.bfloat16, torch.float32])
def test_a_gradient_that_was_gathered_by_features_reaches_main_grad(device_type, main_grad_dtype):
    mc2.turbo_config.update(backend="pipelined", schedule="features", chunks=3, check=1)
    case = Case("row", dtype=torch.bfloat16)
    case.weight.main_grad = torch.ones_like(case.weight, dtype=main_grad_dtype)
    with imitating(device_type):
        case.forward(gradient_accumulation_fusion=True).backward(case.grad)
    assert_same(case.weight.main_grad, case.weight_grad + 1)
    assert_same(case.x.grad, case.x_grad)
    assert {entry.path for entry in mc2.report()} == {"pipelined (features x3)"}


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("device_type", ["cuda", "npu"])
def test_adding_up_a_gathers_products_costs_little_more_than_one_rounding(device_type):
    torch.manual_seed(0)
    x, w = torch.randn(64, 2048).bfloat16(), torch.randn(2048, 32).bfloat16()
    exact = x.double() @ w.double()
    mc2.turbo_config.update(backend="pipelined", schedule="features", chunks=4, check=1)
    with imitating(device_type):
        out = mc2.all_gather_matmul(x.chunk(2)[dist.get_rank()], w, None)
    assert (out - exact).norm() < 2.2 * (exact.bfloat16() - exact).norm()

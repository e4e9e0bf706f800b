"""Matmul + all-reduce, and the layers of a job without sequence parallelism."""

import random

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support import fake_npu, models
from tests.support.fake_npu import A2, A3
from tests.support.layers import assert_as_stock, layer_of
from tests.support.pool import device, on_ranks
from tests.support.unsharded import PATHS, Case, assert_same, paths, restride

WITHOUT_SEQUENCE_PARALLEL = {"sequence_parallel": False}


@on_ranks(1, 2, 3, 8)
@pytest.mark.parametrize("path", PATHS)
def test_it_gives_the_unsharded_product(path):
    mc2.turbo_config.update(**PATHS[path], check=1)
    for rows, middle, dtype in ((2, (3,), torch.float32), (1, (), torch.bfloat16), (0, (2,), torch.float16)):
        case = Case("row", rows=rows, middle=middle, bias=False, dtype=dtype)
        out = mc2.matmul_all_reduce(restride(case.x, dist.get_rank() % 2 and "sliced"), case.weight.t(), None)
        assert_same(out, case._out)
        assert (out.dtype, out.requires_grad) == (dtype, False)


@on_ranks(2, 3, 5, cpu_only=True)
def test_the_direct_schedule_takes_any_rows_and_chunks():
    draw, world = random.Random(7), dist.get_world_size()
    torch.manual_seed(7)
    for rows in (1, world - 1, world, world + 1, *draw.sample(range(2, 60), 12)):
        mc2.turbo_config.update(schedule="direct", chunks=draw.randint(1, 9))
        x, w = torch.randint(-4, 5, (world, rows, 6)).float(), torch.randint(-4, 5, (world, 6, 5)).float()
        out = mc2.matmul_all_reduce(x[dist.get_rank()], w[dist.get_rank()], None)
        assert torch.equal(out, (x @ w).sum(0))


@on_ranks(3, 4)
@pytest.mark.parametrize("schedule", ["direct", "collective"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunks", [1, 3])
def test_all_ranks_get_the_same_bits(schedule, dtype, chunks):
    mc2.turbo_config.update(schedule=schedule, chunks=chunks)
    torch.manual_seed(dist.get_rank())
    out = mc2.matmul_all_reduce(torch.randn(37, 40).to(device(), dtype), torch.randn(40, 24).to(device(), dtype), None)
    first = out.clone()
    dist.broadcast(first, 0)
    assert torch.equal(out, first)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(
    ("soc", "mode", "rows", "backend"),
    [
        (A2, torch.no_grad, 2, "ascend"),
        (A2, torch.inference_mode, 2, "ascend"),
        (A2, torch.enable_grad, 2, "pipelined"),
        (A2, torch.no_grad, 1, "pipelined"),
        (A3, torch.no_grad, 2, "pipelined"),
    ],
)
def test_the_vendors_operator_runs_only_where_it_is_documented(soc, mode, rows, backend):
    mc2.turbo_config.backend = "ascend"
    case = Case("row", bias=False, dtype=torch.bfloat16)
    with fake_npu.installed(soc), mode():
        assert_same(mc2.matmul_all_reduce(case.x[:rows], case.weight.t(), None), case._out[:rows])
    assert paths() == {backend}


@pytest.mark.megatron
@on_ranks(2, 4)
@pytest.mark.parametrize(("kind", "trains"), [("row", "xwb"), ("row", "xb"), ("row", "w"), ("column", "x")])
def test_megatrons_layers_are_overlapped(kind, trains):
    case = Case(kind, trains=trains, group=models.start())
    x = case.x if kind == "row" else case._x.to(case.x)
    assert_as_stock(layer_of(case, WITHOUT_SEQUENCE_PARALLEL), x, fused=True)


@pytest.mark.megatron
@on_ranks(2)
def test_a_frozen_column_layer_gives_its_bias_a_gradient():
    case = Case("column", trains="xb", group=models.start())
    mc2.enable()
    x = case._x.detach().to(case.x).requires_grad_()
    layer_of(case, WITHOUT_SEQUENCE_PARALLEL)(x)[0].mul_(1).backward(case.grad)
    assert_same(x.grad, case._x.grad)
    assert_same(case.bias.grad, case.bias_grad)


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_a_recomputed_forward_is_not_taken_for_inference():
    case = Case("row", dtype=torch.bfloat16, group=models.start())
    layer = layer_of(case, WITHOUT_SEQUENCE_PARALLEL)
    mc2.enable(backend="ascend")
    with fake_npu.installed(A2) as fake, torch.no_grad():
        assert_same(layer.train()(case.x)[0], case._out)
        assert not fake.calls
        assert_same(layer.eval()(case.x)[0], case._out)
        assert fake.calls == [("all-reduce", None)]

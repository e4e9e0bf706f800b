"""torch.compile."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mc2
from mc2 import styles as ours
from tests.support import models
from tests.support.layers import layer_of
from tests.support.plain_torch import mesh_of, mlp, own_input, train
from tests.support.pool import on_ranks
from tests.support.unsharded import LINEAR, Case, assert_same, paths

both = pytest.mark.parametrize("kind", ["column", "row"])


@contextlib.contextmanager
def compiler(backend="aot_eager"):
    """A backend that must be used. The patches for Megatron on CPU switch Dynamo off, which would pass any test."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"), torch._dynamo.config.patch(disable=False):
        yield counter
    assert counter.frame_count


def compiled_linear(case, backend, fullgraph=True, dynamic=None, **options):
    def linear(x, weight, bias):
        return LINEAR[case.kind](x * 1, weight, bias, group=case.group, sizes=case.sizes, **options) * 1

    compiled = torch.compile(linear, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
    return lambda case: compiled(case.x * 1, case.weight, case.bias)  # a Parameter's shape would be static


@on_ranks(2)
@both
@pytest.mark.parametrize(
    ("trains", "rows", "recompute"),
    [("xwb", 4, True), ("xwb", 4, False), ("xb", 4, True), ("w", 4, True), ("xwb", [3, 0], True)],
)
def test_the_linears_compile_whole_forward_and_backward(kind, trains, rows, recompute):
    mc2.turbo_config.all_gather_recomputation = recompute
    case = Case(kind, rows=rows, trains=trains)
    with compiler() as backend:
        case.check(compiled_linear(case, backend)(case))
    assert paths() == {"pipelined"}


@pytest.mark.slow
@on_ranks(2)
def test_the_default_compiler_runs_both_layers():
    column, row = Case("column"), Case("row")

    def layers():
        return column.forward(), row.forward()

    with compiler("inductor") as backend:
        outs = torch.compile(layers, backend=backend, fullgraph=True)()
        torch.autograd.backward(outs, [column.grad, row.grad])
    for case, out in zip((column, row), outs, strict=True):
        assert_same(out, case.expected)
        case.check_gradients()


@on_ranks(2)
@both
def test_one_graph_takes_any_length(kind):
    with compiler() as backend:
        linear = compiled_linear(Case(kind), backend, dynamic=True)
        for rows in (5, 7, 11):
            case = Case(kind, rows=rows)
            case.check(linear(case))
    assert backend.frame_count == 1


@on_ranks(2)
@both
def test_a_graph_follows_the_settings_and_backward_follows_its_forward(kind):
    with compiler() as backend:
        linear = compiled_linear(case := Case(kind), backend)
        case.check(linear(case))
        mc2.report(reset=True)
        with mc2.turbo_config.override(backend="reference"):
            out = linear(case := Case(kind))
        case.check(out)
    assert paths() == {"reference"}


@on_ranks(2)
@both
def test_a_frozen_weight_costs_one_transfer_in_backward(kind):
    case = Case(kind, trains="x")
    with compiler() as backend:
        out = compiled_linear(case, backend)(case)
        mc2.report(reset=True)
        out.backward(case.grad)
    assert mc2.report().fused_calls == 1


@on_ranks(2)
@both
def test_autocast_and_accumulation_fusion_hold_under_compile(kind):
    case = Case(kind)
    with compiler() as backend:
        with torch.autocast(case.x.device.type, torch.bfloat16):
            out = compiled_linear(case, backend)(case)
        assert out.dtype == torch.bfloat16
        case.check(out)
        case.weight.main_grad = torch.zeros_like(case.weight)
        compiled_linear(case, backend, fullgraph=False, gradient_accumulation_fusion=True)(case).backward(case.grad)
    assert_same(case.weight.main_grad, case.weight_grad)


@on_ranks(2)
def test_a_model_with_mc2s_styles_compiles_whole():
    mesh, x = mesh_of(), own_input(3, 4, 8)
    model = mlp(ours, mesh, 1)
    with compiler() as backend:
        model.compile(backend=backend, fullgraph=True)
        torch.testing.assert_close(train(model, x), train(mlp(ours, mesh, 1), x))


@pytest.mark.megatron
@on_ranks(2)
@both
@pytest.mark.parametrize("trains", ["xwb", "xb"])
def test_a_patched_megatron_layer_compiles(kind, trains):
    case = Case(kind, trains=trains, group=models.start())
    layer = layer_of(case)
    mc2.enable()
    with compiler() as backend:
        case.check(torch.compile(lambda x: layer(x * 1)[0] * 1, backend=backend)(case.x))
    assert mc2.report().fused_calls == 2

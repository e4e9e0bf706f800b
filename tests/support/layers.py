"""Megatron's linears around a case's weights, and their comparison with stock."""

import contextlib

import pytest
import torch

import mc2
from tests.support import models
from tests.support.unsharded import Trace, integers, paths

TRAINABLE = "linear_with_grad_accumulation_and_async_allreduce"


def layer_of(case, config=None, **options):
    """A Megatron layer that holds the case's weight and bias."""
    from megatron.core import tensor_parallel

    (n, k), world = case.weight.shape, case.group.size()
    common = {"config": models.config(**config or {}), "init_method": torch.nn.init.zeros_, "bias": True}
    if case.kind == "column":
        layer = tensor_parallel.ColumnParallelLinear(k, n * world, **common | options)
    else:
        row = {"input_is_parallel": True, "skip_bias_add": False}
        layer = tensor_parallel.RowParallelLinear(k * world, n, **common | row | options)
    layer.weight, layer.bias = None if options.get("skip_weight_param_allocation") else case.weight, case.bias
    return layer


def outcome(layer, x, **arguments):
    """The output and all gradients."""
    x = x.detach().requires_grad_()
    leaves = [x, *layer.parameters(), *(value for value in arguments.values() if torch.is_tensor(value))]
    out, bias = layer(x, **arguments)
    grad = integers(*out.shape).to(out)
    return out, bias, torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], grad, allow_unused=True)


def assert_as_stock(layer, x, fused, raises=None, **arguments):
    """``raises`` names an error that stock Megatron must raise, and mc2 with it. Any other error fails the test."""
    results, traces = [], []
    for switch in (mc2.disable, mc2.enable):
        switch()
        with pytest.raises(raises) if raises else contextlib.nullcontext(), Trace() as trace:
            results.append(outcome(layer, x, **arguments))
        traces.append(trace.events)
    if not raises:
        torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
        assert paths() == ({"pipelined"} if fused else {"megatron"})
        assert fused or traces[0] == traces[1]

"""Adapted layers on the fused operators: the same numbers, and no transfer exposed."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mc2
from mc2.layers.model_layers import shard_of
from mc2.lora.adapter import split_dims
from tests.support import fake_npu, models
from tests.support.adapters import RANK, adapted, adapted_layer
from tests.support.pool import on_ranks
from tests.support.timeline import exposed, timeline
from tests.support.unsharded import Case, within_limits

pytestmark = pytest.mark.megatron
both = pytest.mark.parametrize("kind", ["column", "row"])


def assert_near(found, expected, tolerance=0.01):
    assert (found.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def check(case, linear, factors, tolerance=0.01):
    """Both passes, against the unsharded layer in float64."""
    x, weight = case._x.detach().requires_grad_(), case._weight.detach().requires_grad_()
    whole = F.linear(x, weight + 2 * factors["lora_B"] @ factors["lora_A"], case._bias)
    whole.backward(case._grad)
    out, _ = linear.layer(case.x)
    out.backward(case.grad)
    assert_near(out, case._shard(whole, "out"), tolerance)
    for role, leaf, expected in (("x", case.x, x.grad), ("w", case.weight, weight.grad)):
        if role in case.trains:
            assert_near(leaf.grad, case._shard(expected, role), tolerance)
    for name, dim in split_dims(linear.is_column).items():
        factor = getattr(linear.layer, name)
        if factor.sequence_parallel:
            dist.all_reduce(factor.grad, group=case.group)
        assert_near(factor.grad, shard_of(factors[name].grad, dim, linear), tolerance)


def adapters_transfers():
    return [(entry.direction, entry.calls, entry.overlapped) for entry in mc2.report() if entry.k == RANK]


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(
    ("kind", "trains", "operators"),
    [
        ("column", "x", 2),
        ("row", "x", 2),
        ("column", "xw", 1),  # the weight's gradient hides the backward transfer, and the side tensor with it
        ("row", "xw", 2),
    ],
)
def test_no_transfer_is_exposed(kind, trains, operators):
    case = within_limits(kind, trains=trains, group=models.start())
    linear, factors = adapted_layer(case)
    case.weight.requires_grad_("w" in trains)
    mc2.enable(check=1)
    with fake_npu.installed() as fake:
        check(case, linear, factors)
    assert fake.transfers_beside == [1] * operators
    assert adapters_transfers() == [("forward", 1, True), ("backward", 1, True)][:operators]
    assert all(entry.overlapped for entry in mc2.report())


@on_ranks(2, cpu_only=True)
@both
@pytest.mark.parametrize("trains", ["", "w"])
def test_a_first_layer_sends_its_gradient_once_behind_a_matmul(kind, trains):
    case = within_limits(kind, trains=trains, group=models.start())
    linear, factors = adapted_layer(case)
    case.weight.requires_grad_("w" in trains)
    mc2.enable()
    with fake_npu.installed() as fake:
        check(case, linear, factors)
        assert fake.transfers_beside == [1]
        assert adapters_transfers() == [("forward", 1, True), ("backward", 1, True)]
        out, _ = linear.layer(case.x)
        with timeline() as events:
            out.backward(case.grad)
    assert exposed(events) == ([1] if trains else [])  # a trainable weight's own gather has nothing to hide behind


@on_ranks(2)
def test_a_first_layer_without_sequence_parallelism_sums_its_gradient_once():
    case = Case("column", trains="", group=models.start())
    linear, factors = adapted_layer(case, config={"sequence_parallel": False})
    case.x = case._x.detach().to(case.x)
    mc2.enable()
    check(case, linear, factors, tolerance=0)
    assert adapters_transfers() == [("backward", 1, True)]


@on_ranks(2, cpu_only=True)
@both
def test_a_small_update_survives_bf16_without_canns_slow_addmm(kind):
    case = within_limits(kind, bias=False, trains="", group=models.start())
    layer = adapted_layer(case)[0].layer
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([1, -1]).repeat(128))  # the base output is 0
        layer.lora_A.fill_(2**-10), layer.lora_B.fill_(2**-10)  # 1 + their product is 1 in bf16
    mc2.enable()
    with fake_npu.installed(), timeline(work=("aten::addmm",)) as events:
        out, _ = layer(torch.ones_like(case.x))
    assert out.eq(2 * RANK * layer.input_size * 2**-20).all()
    assert "mm" not in events


@on_ranks(2, cpu_only=True)
@both
def test_beside_the_int8_operators(kind):
    case = within_limits(kind, trains="x", group=models.start())
    linear, factors = adapted_layer(case)
    mc2.quantize(linear.layer)
    mc2.enable(check=1)
    with fake_npu.installed() as fake:
        check(case, linear, factors)
    assert fake.calls[0][0].startswith("int8")
    assert fake.transfers_beside == [1, 1]


@on_ranks(2, cpu_only=True)
def test_beside_the_all_reduce_operator():
    case = within_limits("row", trains="", group=models.start())
    linear, factors = adapted_layer(case, config={"sequence_parallel": False})
    mc2.enable(check=1)
    with fake_npu.installed() as fake, torch.no_grad():
        out, _ = linear.layer.eval()(case.x)
    assert_near(out, F.linear(case._x, case._weight + 2 * factors["lora_B"] @ factors["lora_A"], case._bias))
    assert (fake.calls, fake.transfers_beside) == ([("all-reduce", None)], [1])
    assert adapters_transfers() == [("forward", 1, True)]


@on_ranks(2, cpu_only=True)
def test_a_model_with_dropout_and_recompute_gets_the_same_bits_as_with_blocking_transfers():
    models.start()
    sizes = {"hidden_size": 512, "ffn_hidden_size": 512, "num_layers": 1, "dtype": torch.bfloat16}
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    mc2.enable(backend="ascend")
    with fake_npu.installed() as fake, mock.patch.dict(os.environ, HCCL_OP_EXPANSION_MODE="AIV"):
        expected = models.gradients(adapted("llama", dropout=0.5, **sizes), models.tokens())
    assert not any(fake.transfers_beside)
    mc2.report(reset=True)
    with fake_npu.installed() as fake:
        found = models.gradients(adapted("llama", dropout=0.5, **sizes, **recompute), models.tokens())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert sum(fake.transfers_beside) == 4 * 3  # four linears: forward, again, and backward
    assert all(overlapped for _, _, overlapped in adapters_transfers())

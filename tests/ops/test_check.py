"""--mc2-check."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends.exchange import Exchange
from mc2.core import collectives
from mc2.core.log import logger
from mc2.ops import checking
from tests.support import fake_npu, models
from tests.support.layers import layer_of
from tests.support.pool import device, on_ranks
from tests.support.unsharded import Case, Trace, within_limits


@on_ranks(2, 8, cpu_only=True)
@pytest.mark.parametrize(("kind", "fault"), [("row", "average"), ("row", "swap"), ("column", "swap")])
def test_a_wrong_operator_stops_every_rank(kind, fault):
    mc2.turbo_config.check = 1
    case = within_limits(kind, group=dist.new_group())
    message = rf"backend ascend differs .* {4 * dist.get_world_size()}x256x256 bfloat16 .* relative error of up to \d"
    with fake_npu.installed(fault=fault), pytest.raises(RuntimeError, match=message):
        case.forward()


@on_ranks(2, cpu_only=True)
def test_a_fault_that_shows_only_in_backward_is_caught():
    mc2.turbo_config.check = 1
    case = within_limits("column", trains="x", group=dist.new_group())
    with fake_npu.installed(fault="average"):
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


@pytest.mark.megatron
@on_ranks(2)
@pytest.mark.parametrize(("name", "value"), [("precision", "fp8"), ("fused_loss", True), ("moe", False)])
@pytest.mark.parametrize("tp", [2, 1])
def test_ranks_that_differ_in_any_setting_are_named(name, value, tp):
    models.start(tp=tp, ep=2)
    checking._checked.clear()  # as in a new job
    mc2.enable(check=1, **{name: value} if dist.get_rank() else {})
    model = models.build("moe")
    with pytest.raises(RuntimeError, match=rf"ranks disagree on '{name}'.* rank 1 has {value}"):
        model.decoder(torch.ones(8, 1, models.HIDDEN, device=device()), None)


@pytest.mark.megatron
@on_ranks(2)
@pytest.mark.parametrize("kind", ["column", "row"])
def test_a_rank_that_alone_leaves_a_layer_to_megatron_is_named(kind):
    case = Case(kind, group=models.start(), k=13)
    if dist.get_rank():
        case.weight.__class__ = type("Special", (torch.nn.Parameter,), {})
    mc2.enable(check=1)
    with pytest.raises(RuntimeError, match="disagree on 'whether mc2 takes the layer'"):
        layer_of(case)(case.x)


def spoiling(nth, counter):
    """The ``nth`` round that rank 1 waits for is 60% too large. The reference makes no rounds."""
    hold = Exchange._hold

    def spoilt(exchange, works, buffers, result):
        def wrong():
            rows = result()
            if next(counter) == nth and dist.get_rank() == 1:
                rows.copy_(rows.float() * 1.6 + (rows.float() == 0))
            return rows

        return hold(exchange, works, buffers, wrong)

    return mock.patch.object(Exchange, "_hold", spoilt)


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("job", ["dense", "fused loss", "all-reduce", "LoRA", "QLoRA", "fp8"])
def test_an_error_in_any_one_transfer_of_a_callback_stops_it(job):
    models.start()
    model = models.build("llama", num_layers=1, sequence_parallel=job != "all-reduce")
    if "LoRA" in job:
        for name, factor in mc2.lora.inject(model, rank=2).named_parameters():
            factor.data += 0.1 * name.endswith("lora_B")
    if job == "QLoRA":
        mc2.quantize(model)
    mc2.enable(check=10**6, schedule="collective", fused_loss=job == "fused loss")
    mc2.turbo_config.precision = "fp8" if job == "fp8" else "full"
    with spoiling(-1, counter := itertools.count()):
        models.gradients(model, models.tokens())
    rounds = next(counter)
    assert rounds >= 2
    for nth in range(rounds):
        with spoiling(nth, itertools.count()), pytest.raises(RuntimeError, match=r"differs from the reference"):
            models.gradients(model, models.tokens())

"""Expert tensor parallelism: its gather and scatter are hidden, with and without expert parallelism."""

import contextlib
import functools
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.bench.memory import measure_memory
from tests.support import fake_npu, models, moe, strict_transport
from tests.support.models import assert_agree
from tests.support.pool import on_ranks
from tests.support.timeline import exposed_on_one_queue, timeline

pytestmark = pytest.mark.megatron
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@contextlib.contextmanager
def traced():
    """The timeline, and each transfer's group."""
    groups = []

    def noting(real):
        def call(*args, group, **options):
            groups.append(group)
            return real(*args, group=group, **options)

        return call

    with timeline(even_empty=False) as events:
        names = ("all_to_all_single", "all_reduce", "all_gather_single", "all_gather_into_tensor")
        with mock.patch.multiple(dist, **{name: noting(getattr(dist, name)) for name in names if hasattr(dist, name)}):
            yield events, groups


def reported(overlapped):
    entries = [entry for entry in mc2.report() if entry.layer.startswith("expert")]
    return sum(entry.calls for entry in entries if bool(entry.exposed_because) != overlapped)


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(("kind", "ep", "etp"), [("sequential", 2, 2), ("te", 2, 2), ("sequential", 1, 4)])
def test_on_one_queue_only_the_counts_are_exposed_and_the_report_says_what_ran(kind, ep, etp):
    models.start(tp=1, ep=ep, etp=etp)
    layer = moe.layer_of(moe.build(kind, moe_aux_loss_coeff=0))  # which has a transfer of its own
    x, hops = moe.tokens(layer, length=40), 1 + (ep > 1)
    with moe.uneven_collectives():
        stock = moe.results(layer, x)
    # Without own rows, nothing hides the first stage's way in, the last one's way out, or the probabilities.
    for schedule, chunks, exposed in (("collective", 4, 1), ("collective", 16, 1), ("chunked", 4, 3 + 4 * hops)):
        mc2.enable(schedule=schedule, chunks=chunks)
        mc2.report(reset=True)
        with traced() as (events, groups):
            found = moe.results(layer, x)
        assert_agree(found, stock)
        assert len(groups) == 3 + 4 * hops * chunks == reported(True) + reported(False)
        assert reported(False) == len(exposed_on_one_queue(events, groups))
        assert reported(False) == exposed or chunks == 16  # then a rank may have no rows of its own in a stage
    assert {entry.group_size for entry in mc2.report() if entry.layer == "expert_tp"} == {etp}


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(("ep", "favoured"), [(2, (0, 1)), slow(1, (3, 7)), slow(2, (3, 7))])
def test_idle_ranks_make_the_same_transfers_in_the_same_order(ep, favoured):
    models.start(tp=1, ep=ep, etp=4 // ep)
    layer = moe.layer_of(moe.build(moe_aux_loss_coeff=0, recompute_granularity="selective", recompute_modules=["moe"]))
    moe.favour(layer, favoured)
    x = moe.tokens(layer, length=(1, 9, 2, 5)[dist.get_rank()])
    with moe.uneven_collectives():
        stock = moe.results(layer, x)
    for plan in ({"chunks": 1}, {"chunks": 3, "check": 1}, {"backend": "reference"}):
        mc2.enable()
        with mc2.turbo_config.override(schedule="collective", **plan), strict_transport.installed() as transport:
            assert_agree(moe.results(layer, x), stock)
            transport.check()
    mc2.enable(schedule="collective", chunks=3)
    mc2.report(reset=True)
    with traced() as (events, groups):
        moe.results(layer, x)
    assert reported(False) == len(exposed_on_one_queue(events, groups))
    kinds = [groups.index(group) for group in groups]
    dist.all_gather_object(everyones := [None] * 4, (kinds, [event for event in events if event != "mm"]))
    assert everyones == everyones[:1] * 4


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(("kind", "bits"), [("sequential", "int8"), ("te", "fp8")])
def test_adapters_and_eight_bits_hold_where_ranks_that_split_an_expert_have_other_rows(kind, bits):
    models.start(tp=2, ep=2, etp=2)
    layer = moe.layer_of(mc2.quantize(mc2.lora.inject(moe.build(kind), rank=2), bits))
    for name, factor in layer.named_parameters():
        if "lora_B" in name:
            torch.nn.init.constant_(factor, 0.1)
    moe.favour(layer, (0, 7) if dist.get_rank() % 2 else (2, 5))  # so only one of them has own rows in a stage
    with moe.uneven_collectives():
        stock = moe.results(layer, x := moe.tokens(layer))
    mc2.enable(schedule="collective", chunks=4, check=1)
    with strict_transport.installed() as transport:
        assert_agree(moe.results(layer, x), stock)
        transport.check()


@on_ranks(4, cpu_only=True)
def test_an_eight_bit_gather_changes_nothing_beyond_the_experts_own_cast():
    models.start(tp=2, ep=2, etp=2)
    layer = moe.layer_of(moe.build())
    mc2.enable(precision="fp8", moe=False)
    with moe.uneven_collectives():
        expected = moe.results(layer, x := moe.tokens(layer))
    left = {(entry.layer, entry.calls) for entry in mc2.report(reset=True) if entry.bytes}
    assert left == {("experts", 1), ("expert_tp", 1)}
    mc2.enable(moe=True, schedule="collective", chunks=3, check=1)
    with strict_transport.installed():
        found = moe.results(layer, x)
    assert_agree(found, expected, tolerance=2e-3)  # the least values round apart
    assert {entry.dtype for entry in mc2.report() if entry.layer == "expert_tp"} == {"float32", "float32 as fp8"}


@pytest.mark.slow
@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(("ep", "etp"), [(4, 1), (2, 2), (1, 4)])
def test_the_peak_memory_is_near_stocks_for_whole_experts_and_below_it_for_split_ones(ep, etp):
    models.start(tp=1, ep=ep, etp=etp)
    layer = moe.layer_of(moe.build(hidden_size=128, moe_ffn_hidden_size=128))
    x = moe.tokens(layer, length=128)

    def peak():
        return measure_memory(lambda: moe.results(layer, x), x.device)

    with moe.uneven_collectives():
        stock = peak()
    for kernels, (schedule, chunks) in itertools.product((False, True), (("serial", 1), ("collective", 4))):
        mc2.enable(backend="ascend", schedule=schedule, chunks=chunks)
        with moe.sorting_kernels(layer) if kernels else fake_npu.installed():
            most, saved = peak()
        assert most <= (1.1 if etp == 1 else 1) * stock[0], (kernels, schedule)
        assert saved <= 1.01 * stock[1], (kernels, schedule)  # it saves other indices


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(
    ("ep", "etp", "kernels"), [(2, 2, True), slow(4, 1, True), slow(2, 2, False), slow(1, 4, False)]
)
def test_a_rank_with_no_tokens_still_multiplies_the_others(ep, etp, kernels):
    """In the run of stock Megatron, that rank has tokens whose outputs are left out of the loss."""
    models.start(tp=1, ep=ep, etp=etp)
    layer = moe.layer_of(moe.build(moe_aux_loss_coeff=0))
    x, kept = moe.tokens(layer).flatten(0, 1), slice(0 if dist.get_rank() == 1 else None)
    probs, routing_map = (each.detach() for each in layer.router(x[:, None]))

    def results(run, length):
        layer.zero_grad()
        inputs = [each[length].clone().requires_grad_() for each in (x, probs)]
        out = run(*inputs, routing_map[length])[kept]
        out.square().sum().backward()
        found = {name: parameter.grad for name, parameter in layer.experts.named_parameters()}
        return found | ({"output": out.detach(), "x": inputs[0].grad, "probs": inputs[1].grad} if len(out) else {})

    def run_layer(x, probs, routing_map):
        with mock.patch.object(layer.router, "forward", return_value=(probs, routing_map)):
            return layer(x[:, None])[0][:, 0]

    with moe.uneven_collectives():
        stock = results(run_layer, slice(None))
    for schedule, chunks in (("serial", 1), ("collective", 3)):
        mc2.enable(backend="ascend", schedule=schedule, chunks=chunks, check=1)
        with moe.sorting_kernels(layer) if kernels else fake_npu.installed(), strict_transport.installed() as transport:
            assert_agree(results(run_layer, kept), stock)
            transport.check()


@on_ranks(4, cpu_only=True)
def test_a_profile_has_lines_for_the_gather_and_the_scatter(tmp_path):
    models.start(tp=2, ep=2, etp=2)
    layer = moe.layer_of(moe.build())
    mc2.enable(schedule="collective", chunks=2)
    with contextlib.redirect_stdout(io.StringIO()) as printed, mc2.profile(tmp_path):
        moe.results(layer, moe.tokens(layer))
    assert printed.getvalue().count("expert_tp") == (0 if dist.get_rank() else 4)

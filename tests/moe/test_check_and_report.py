"""``--mc2-check`` fails on an error in any transfer of an MoE layer, and the report says what really happened."""

import itertools
import types
from unittest import mock

import pytest
import torch.distributed as dist

import mc2
from mc2.backends.exchange import Exchange
from mc2.ops import checking
from tests.support import models, moe
from tests.support.models import assert_agree
from tests.support.pool import on_ranks
from tests.support.timeline import exposed, timeline

pytestmark = pytest.mark.megatron
SHARED = {"moe_shared_expert_intermediate_size": 16}


class Faulty:
    """Makes one of the asynchronous all-to-alls 60% wrong on the last rank. The blocking ones stay right."""

    def __init__(self, wrong=None):
        self.wrong, self.count, self._real = wrong, 0, dist.all_to_all_single

    def __call__(self, out, *args, async_op=False, **options):
        self._real(out, *args, **options)
        if async_op:
            if self.count == self.wrong and dist.get_rank() == dist.get_world_size() - 1:
                out.copy_(out * 0.4)
            self.count += 1
            return types.SimpleNamespace(wait=lambda: None)


def assert_each_error_is_caught(layer, transfers):
    x = moe.tokens(layer)
    for wrong in (*range(transfers), None):
        checking._checked.clear()
        with mock.patch.object(dist, "all_to_all_single", faulty := Faulty(wrong)):
            if wrong is None:
                moe.results(layer, x)
                assert faulty.count == transfers
            else:
                with pytest.raises(RuntimeError, match="differs from the reference"):
                    moe.results(layer, x)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(
    ("settings", "options", "transfers"),
    [
        ({"schedule": "collective", "chunks": 2}, {}, 2 * (1 + 4)),
        ({"precision": "fp8"}, {}, 2 * (1 + 3)),  # with the scales
        ({}, {"recompute_granularity": "selective", "recompute_modules": ["moe"]}, 3 * (1 + 2)),
    ],
)
def test_an_error_in_any_all_to_all_stops_the_job(settings, options, transfers):
    models.start(tp=1, ep=2)
    mc2.enable(check=1, **settings)
    assert_each_error_is_caught(moe.layer_of(moe.build(**options)), transfers)


@on_ranks(2, cpu_only=True)
def test_so_does_an_error_in_the_counts_and_the_reference_backend_avoids_them_all():
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build())
    stock = moe.results(layer, x := moe.tokens(layer))
    mc2.enable(check=1)
    checking._checked.clear()

    def gather(*args, real=Exchange.gather):
        wait = real(*args)
        return lambda: wait().flip(0)

    with mock.patch.object(Exchange, "gather", gather):
        with pytest.raises(RuntimeError, match="the gathered rows differ"):
            layer(x)
        with mc2.turbo_config.override(backend="reference"), mock.patch.object(dist, "all_to_all_single", Faulty(0)):
            mc2.report(reset=True)
            assert_agree(moe.results(layer, x), stock)
    assert {(entry.backend, entry.overlapped) for entry in mc2.report() if entry.bytes} == {("reference", False)}


@on_ranks(4, cpu_only=True)
def test_so_does_an_error_between_the_ranks_that_split_an_expert():
    models.start(tp=2, ep=2, etp=2)
    mc2.enable(check=1)
    layer = moe.layer_of(moe.build())
    # The group that sees it raises, and the job ends. Here the other group would wait, so the faults are collected.
    for wrong in (2, 3, 4):  # the probabilities, the rows and their sums
        checking._checked.clear()
        with (
            mock.patch.object(dist, "all_to_all_single", Faulty(wrong)),
            mock.patch.object(checking, "_verdict") as said,
        ):
            layer(moe.tokens(layer))
        assert sum(bool(call.args[2]) for call in said.call_args_list) == (dist.get_rank() == 3)


def exposed_calls(direction):
    return sum(e.calls for e in mc2.report() if e.bytes and not e.overlapped and e.direction == direction)


@on_ranks(2, cpu_only=True)
def test_each_transfer_is_reported_by_what_ran_while_it_was_in_flight():
    models.start(tp=1, ep=2)
    plans = (("serial", 1), ("collective", 1), ("collective", 3), ("chunked", 2))
    for options in ({}, SHARED, SHARED | {"moe_shared_expert_overlap": True}):
        layer = moe.layer_of(moe.build(**options))
        for (schedule, chunks), needs_input in itertools.product(plans, (True, False)):
            mc2.enable(schedule=schedule, chunks=chunks)
            mc2.report(reset=True)
            with timeline() as forward:
                out, _ = layer(moe.tokens(layer, length=30).requires_grad_(needs_input))
            with timeline() as backward:
                out.sum().backward()
            for direction, events in (("forward", forward), ("backward", backward)):
                calls = sum(e.calls for e in mc2.report() if e.bytes and e.direction == direction)
                assert calls == sum(event.startswith("send") for event in events)
                assert exposed_calls(direction) == len(exposed(events)), (options, schedule, events)


@on_ranks(2, cpu_only=True)
def test_a_shared_expert_hides_half_of_one_stage_and_an_idle_rank_hides_nothing():
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(**SHARED))
    mc2.enable()
    moe.results(layer, moe.tokens(layer))
    assert {(e.layer, e.direction, e.operation, e.overlapped) for e in mc2.report(reset=True) if e.bytes} == {
        ("expert_counts", "forward", "all_gather", False),
        ("expert_probs", "forward", "all_to_all", True),
        ("experts", "forward", "all_to_all_experts", True),
        ("experts", "forward", "experts_all_to_all", False),
        ("experts", "backward", "all_to_all_experts", False),
        ("experts", "backward", "experts_all_to_all", True),
        ("expert_probs", "backward", "all_to_all", True),
    }
    layer = moe.layer_of(moe.build())
    moe.favour(layer, (0, 3))
    mc2.enable(schedule="collective", chunks=2)
    moe.results(layer, moe.tokens(layer))
    assert {e.overlapped for e in mc2.report() if e.layer == "experts"} == {dist.get_rank() == 0}

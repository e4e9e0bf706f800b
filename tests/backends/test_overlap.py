"""Overlap itself: a transfer must start before a matmul, and be waited for only after it."""

import pytest
import torch

import mc2
from tests.support import models, strict_transport
from tests.support.adapters import adapted_layer
from tests.support.pool import on_ranks
from tests.support.timeline import exposed, timeline
from tests.support.unsharded import Case

GATHER_APART = "send0 send1 mm wait0 mm wait1 mm"
SCATTER_APART = "mm send0 mm send1 mm wait0 wait1"
ORDERS = {
    "collective": (GATHER_APART, SCATTER_APART, "mm send0 mm send1 wait0 wait1"),
    "direct": (GATHER_APART, SCATTER_APART, "mm send0 mm send1 mm wait0 send2 mm wait1 send3 wait2 wait3"),
    "chunked": ("send0 send1 wait0 mm wait1 mm", "mm send0 mm send1 wait0 wait1", "mm send0 mm send1 wait0 wait1"),
    "features": ("send0 send1 wait0 mm wait1 mm", "mm send0 mm send1 wait0 wait1", "mm send0 mm send1 wait0 wait1"),
    "serial": ("send0 wait0 mm", "mm send0 wait0", "mm send0 wait0"),
}


def passes(case, forward=None):
    with timeline() as there:
        out = forward() if forward else case.forward()
    with timeline() as back:
        out.backward(case.grad)
    return there, back


@on_ranks(2, 4, cpu_only=True)
@pytest.mark.parametrize("schedule", ORDERS)
def test_the_order_of_sends_matmuls_and_waits(schedule):
    """Also that a piece is one matmul and one transfer, however many peers it holds."""
    mc2.turbo_config.update(schedule=schedule, chunks=2)
    gather, scatter, all_reduce = (order.split() for order in ORDERS[schedule])
    assert passes(Case("column", trains="x")) == (gather, scatter)
    assert passes(Case("row", trains="x")) == (scatter, gather)
    assert passes(Case("row", trains="xw"))[1] == [*gather, *["mm"] * (2 if schedule == "features" else 1)]
    case = Case("row")
    with timeline() as events:
        mc2.matmul_all_reduce(case.x, case.weight.t(), None)
    assert events == all_reduce


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize("schedule", ["collective", "direct", "chunked", "features"])
def test_on_an_accelerator_a_piece_is_sent_only_one_matmul_ahead(schedule):
    """With one hardware queue, a matmul cannot start before a transfer that was issued ahead of it."""
    mc2.turbo_config.update(schedule=schedule, chunks=3)
    case = Case("column", trains="x")
    with strict_transport.on("cuda"), timeline() as events:
        out = case.forward()
    own_rows = "mm " * (schedule in ("collective", "direct"))
    assert " ".join(events) == f"send0 {own_rows}send1 wait0 mm send2 wait1 mm wait2 mm"
    case.check(out)


@on_ranks(2, 4)
@pytest.mark.parametrize("schedule", ORDERS)
def test_a_trainable_column_backward_hides_each_transfer_behind_a_matmul(schedule):
    mc2.turbo_config.schedule = schedule
    _, backward = passes(Case("column"))
    own_rows = ["mm"] * (schedule in ("collective", "direct"))
    assert backward == ["send0", "mm", "send1", *own_rows, "wait0", "mm", "wait1"]


@on_ranks(2, 4, cpu_only=True)
@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["column", "row"])
def test_default_settings_expose_at_most_one_piece_on_an_accelerator_and_none_on_cpu(device_type, kind):
    for trains, rows in (("xw", 256), ("x", 256), ("x", [300, 700, 256, 256][: torch.distributed.get_world_size()])):
        with strict_transport.accelerator_branches(device_type, piece_rows=128), strict_transport.installed():
            for events in passes(Case(kind, rows=rows, middle=(), trains=trains)):
                assert "send0" in events
                sends = sum(event.startswith("send") for event in events)
                may_expose_an_end = device_type != "cpu" and not isinstance(rows, list) and sends > 2
                assert exposed(events) in ([[], [0], [sends - 1]] if may_expose_an_end else [[]])
    assert mc2.report().summary.endswith("with 100% of the bytes.")


@pytest.mark.megatron
@on_ranks(2)
@pytest.mark.parametrize("kind", ["column", "row"])
@pytest.mark.parametrize("bits", [None, "int8"])
def test_side_tensors_are_hidden_too(kind, bits):
    case = Case(kind, trains="x", group=models.start())
    layer = adapted_layer(case)[0].layer
    mc2.quantize(layer, bits) if bits else None
    mc2.enable(chunks=2)
    forward, backward = passes(case, lambda: layer(case.x)[0])
    assert exposed(forward) == exposed(backward) == []
    scales = bool(bits) and kind == "column"
    assert [sum(event.startswith("send") for event in events) for events in (forward, backward)] == [3 + scales, 3]

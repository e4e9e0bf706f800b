"""Shards of different lengths. The property test in test_ops.py draws them too."""

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support import fake_npu
from tests.support.pool import on_ranks
from tests.support.unsharded import OPERATION, PATHS, Case, Trace, assert_same, paths, within_limits

both = pytest.mark.parametrize("kind", ["column", "row"])
SIZES = [5, 0, 1, 9, 0, 2, 3, 3]


@on_ranks(2, 4, 8)
@both
@pytest.mark.parametrize("path", PATHS)
def test_output_and_gradients_match_the_unsharded_layer(kind, path):
    sizes = SIZES[: dist.get_world_size()]
    for trains, recompute in (("xwb", True), ("xwb", False), ("xb", True)):
        mc2.turbo_config.update(**PATHS[path], all_gather_recomputation=recompute)
        Case(kind, rows=sizes, trains=trains).check()
    case = Case(kind, rows=sizes, bias=False)
    assert_same(OPERATION[kind](case.x, case.weight.t(), None, sizes=torch.tensor(sizes)), case.expected)


@on_ranks(4, cpu_only=True)
@both
@pytest.mark.parametrize("schedule", ["auto", "direct", "collective", "chunked", "features", "serial"])
def test_pipelined_sends_no_padding(kind, schedule):
    mc2.turbo_config.update(backend="pipelined", schedule=schedule, chunks=2)
    sizes, own = SIZES[:4], SIZES[dist.get_rank()]
    case = Case(kind, rows=sizes, middle=(), k=8, n=8)
    with Trace() as trace:
        case.forward()
    assert trace.bytes_sent == (3 * own if kind == "column" else sum(sizes) - own) * 8 * 4
    case.check()


@on_ranks(2, cpu_only=True)
@both
@pytest.mark.parametrize(
    ("sizes", "backend"), [([5, 4], "ascend"), ([3, 5], "ascend"), ([3, 1], "pipelined"), ([0, 4], "pipelined")]
)
def test_ascend_pads_a_slight_skew_and_hands_a_strong_one_over(kind, sizes, backend):
    with fake_npu.installed():
        within_limits(kind, rows=sizes, trains="xb").check()
        assert paths() == {backend}
        mc2.turbo_config.all_gather_recomputation = False
        within_limits(kind, rows=sizes).check()


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        ("column", [3, 5], "gives rank . a length of ., but dimension 0 of the input is 4"),
        ("row", [3, 4], r"sizes=\[3, 4\] adds up to 7, but dimension 0 of the input is 8"),
        ("column", [4], "each of 2 ranks"),
        ("column", [], "each of 2 ranks"),
        ("row", [9, -1], "0 or more"),
        ("row", [4.0, 4.0], "whole length"),
        ("row", 4, "must list"),
    ],
)
def test_a_list_that_disagrees_fails_before_anything_is_sent(kind, sizes, message):
    case = Case(kind)
    case.sizes = sizes
    with Trace() as trace, pytest.raises(ValueError, match=message):
        case.forward()
    assert not trace.sent


@on_ranks(2)
def test_the_check_catches_ranks_with_different_lists():
    mc2.turbo_config.check = 1
    case = Case("row", rows=[[3, 5], [5, 3]][dist.get_rank()], k=7)
    with pytest.raises(RuntimeError, match="disagree on 'rows of each rank'"):
        case.forward()

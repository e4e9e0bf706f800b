"""Dead ranks, rebuilt groups and long runs."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import time
import tracemalloc
import weakref

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends.pieces import rounds_of
from mc2.ops import dispatch, operations
from tests.support import strict_transport
from tests.support.pool import Pool, device, on_ranks
from tests.support.unsharded import Case, Trace


def lose_a_rank(kind, schedule, frozen_solid):
    class StopAtFirstSend(Trace):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if self.sent and dist.get_rank() == 1:
                time.sleep(6) if frozen_solid else None
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__torch_dispatch__(func, types, args, kwargs)

    mc2.turbo_config.update(schedule=schedule, chunks=4)
    case = Case(kind, rows=64)
    dist.barrier()
    with StopAtFirstSend():
        case.forward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "schedule", "frozen_solid"),
    [(kind, schedule, False) for kind in ("column", "row") for schedule in ("direct", "collective")]
    + [("column", "direct", True)],
)
def test_the_others_raise_when_a_rank_is_lost_in_mid_transfer(kind, schedule, frozen_solid):
    with contextlib.closing(Pool(3, cpu_only=True, group_timeout=3)) as pool:
        outcomes = dict(pool.outcomes(lose_a_rank, kind=kind, schedule=schedule, frozen_solid=frozen_solid))
    assert [outcomes[rank][0] for rank in range(3)] == ["failed", "died", "failed"]
    assert all("RuntimeError" in outcomes[rank][1] for rank in (0, 2))
    assert not frozen_solid or "Timed out" in outcomes[0][1] + outcomes[2][1]


@on_ranks(2, 3, cpu_only=True)
@pytest.mark.parametrize("schedule", ["collective", "direct", "chunked", "features"])
@pytest.mark.parametrize("transport", [contextlib.nullcontext, strict_transport.on])
def test_the_next_call_works_after_every_rank_has_caught_an_error_in_a_matmul(schedule, transport):
    class RunOutOfMemory(Trace):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.name().startswith(("aten::mm", "aten::addmm")) and self.events.count("matmul") == survives:
                raise torch.OutOfMemoryError
            return super().__torch_dispatch__(func, types, args, kwargs)

    mc2.turbo_config.update(schedule=schedule, chunks=2)
    with transport("cuda"):
        for kind, survives in itertools.product(("column", "row"), range(5)):  # noqa: B007
            case = Case(kind)
            with pytest.raises(torch.OutOfMemoryError), RunOutOfMemory():
                case.forward().backward(case.grad)
            Case(kind).check()


def freeze_on_one_rank(schedule, rows):
    mc2.turbo_config.schedule = schedule
    case = Case("column", rows=rows, trains="x" if dist.get_rank() == 1 else "xw")
    case.check()


@pytest.mark.parametrize(("schedule", "rows"), [("collective", 4), ("direct", [2, 3])])
def test_a_layer_that_is_frozen_on_one_rank_gives_no_wrong_gradient(schedule, rows):
    with contextlib.closing(Pool(2, cpu_only=True, group_timeout=2)) as pool:
        outcomes = dict(pool.outcomes(freeze_on_one_rank, schedule=schedule, rows=rows))
    errors = [text for status, text in outcomes.values() if status != "ok"]
    assert errors
    assert all("RuntimeError" in text and "AssertionError" not in text for text in errors)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("schedule", ["collective", "direct"])
def test_a_call_leaves_no_memory_behind(schedule):
    class Made(Trace):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if isinstance(result, torch.Tensor) and not func.is_view:
                made.append(weakref.ref(result.untyped_storage()))
            return result

    mc2.turbo_config.update(schedule=schedule, chunks=2)
    made, cases = [], [Case(kind, trains="") for kind in ("column", "row")]
    with Made():
        for case in cases:
            case.forward()
    dist.barrier()  # gloo's threads let go of their last work
    dist.barrier()
    gc.collect()
    assert made
    assert [storage for storage in made if storage() is not None] == []


@on_ranks(4)
def test_groups_can_be_destroyed_and_made_again(tmp_path):
    mc2.turbo_config.update(check=1, tune=tmp_path / "plans.json")
    for members in ([[0, 1], [2, 3]], [[0, 1, 2, 3]], [[0, 3], [1, 2]]):
        group, _ = dist.new_subgroups_by_enumeration(members)
        Case("column", group=group).check()
        Case("row", group=group).check()
        dist.barrier()
        dist.destroy_process_group(group)
        gone = weakref.ref(group)
        del group, _
        gc.collect()
        assert gone() is None


@pytest.mark.slow
@on_ranks(2)
def test_memory_is_flat_over_2000_steps_of_changing_length():
    up, down = (torch.ones(4, 4, device=device(), requires_grad=True) for _ in range(2))

    def train(lengths):
        for length in lengths:
            x = torch.ones(length, 4, device=device(), requires_grad=True)
            hidden = mc2.column_parallel_linear(x, up, group=None)
            mc2.row_parallel_linear(hidden, down, group=None).sum().backward()
        del x, hidden
        gc.collect()
        tensors = sum(type(found) is torch.Tensor for found in gc.get_objects())
        return tensors, len(mc2.report())

    before = train([2000, 1])
    tracemalloc.start()
    after = train((length * 7) % 2000 + 1 for length in range(2000))
    sys._clear_type_cache()  # it keeps up to 4,096 attribute names alive
    for cached in (rounds_of, operations._even_shards):
        assert cached.cache_info().currsize <= 64
        cached.cache_clear()
    assert len(dispatch._decided_before) <= dispatch._MOST_REMEMBERED
    dispatch._decided_before.clear()
    gc.collect()  # which empties Python's free lists
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (
        after[0] < before[0] + 8 and after[1] == before[1]
    )  # gloo's threads let go of the last buffers a little later
    assert held < 20_000

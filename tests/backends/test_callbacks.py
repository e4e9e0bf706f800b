"""What every backend and schedule promises a callback, on gloo and under the rules of NCCL and HCCL."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist

from mc2.backends import TRANSFERS
from mc2.core.call import ALL_REDUCE, GATHER, REFERENCE, SCATTER, BackendPlan, SharedCall
from tests.support import strict_transport
from tests.support.pool import on_ranks
from tests.support.unsharded import integers


def transfer(op, plan, shards):
    """The pieces that the callback was given, after checking what was moved."""
    rank, world, pieces, worked = dist.get_rank(), len(shards), [], []
    call = SharedCall(op, shards, 3, 3, torch.float64, torch.device("cpu"), dist.group.WORLD, keep_gathered=True)
    whole, side_tensor, numbers = integers(call.rows, 3), integers(call.rows, 2, seed=1), torch.arange(call.rows)

    def own(tensor):
        return tensor if op == ALL_REDUCE else tensor.split(shards)[rank]

    def consume(piece, rows, scales):
        pieces.append(piece.read(numbers).tolist())
        assert torch.equal(rows, piece.read(whole))
        assert torch.equal(scales[0], piece.read(-side_tensor))
        piece.write(copy, lambda place: place.copy_(rows))

    def produce(piece, out):
        pieces.append(piece.read(numbers).tolist())
        out.copy_(piece.read(whole) * (rank + 1))

    if op == GATHER:
        copy = torch.full_like(whole, torch.nan)
        moved = TRANSFERS[plan.backend].gather(call, plan, own(whole), consume, [own(side_tensor)], [own(-side_tensor)])
        assert all(map(torch.equal, (copy, moved.rows, *moved.side_tensors), (whole, whole, side_tensor)))
    else:
        moved = TRANSFERS[plan.backend].reduce(call, plan, produce, [side_tensor], lambda: worked.append(len(pieces)))
        assert torch.equal(moved.rows, own(whole) * world * (world + 1) / 2)
        assert torch.equal(moved.side_tensors[0], own(side_tensor) * world)
        assert worked == [len(pieces)]
        assert torch.equal(side_tensor, integers(call.rows, 2, seed=1))
    return pieces


@on_ranks(2, 3, 5, cpu_only=True)
@pytest.mark.parametrize("op", [GATHER, SCATTER, ALL_REDUCE])
def test_each_row_is_given_once_in_a_fixed_order_and_side_tensors_arrive(op):
    draw, world = random.Random(op), dist.get_world_size()
    for schedule in ("", "collective", "direct", "chunked", "serial") * 3:
        plan = BackendPlan("pipelined", schedule, draw.randint(1, 5) if schedule != "serial" else 1)
        shards = (draw.choice([1, 2, 7]),) * world
        if op != ALL_REDUCE and schedule in ("", "direct", "serial") and draw.random() < 0.6:
            shards = (*draw.choices([0, 1, 6], k=world - 1), 2)
        runs = []
        for transport in (contextlib.nullcontext(), strict_transport.on("cuda")):
            with transport:
                runs.append(transfer(op, plan if schedule else REFERENCE, shards))
        assert runs[0] == runs[1]
        assert sorted(row for piece in runs[0] for row in piece) == [
            *range(shards[0] if op == ALL_REDUCE else sum(shards))
        ]

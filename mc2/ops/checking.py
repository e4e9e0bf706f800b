"""``--mc2-check``: the ranks must agree on each call, and its result must agree with the reference."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.backends import reference
from mc2.backends.matmul import Product, multiply
from mc2.backends.pieces import Columns
from mc2.core import collectives, state
from mc2.core.call import GATHER, BackendPlan, SharedCall
from mc2.core.config import Settings
from mc2.core.eight_bit import Operand, scaled_like
from mc2.core.errors import Mc2RuntimeError
from mc2.core.log import say_once

# Past this many shapes the oldest is forgotten, and is then checked again.
_MOST_SHAPES = 1024
_checked: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[Any, ...], int]] = weakref.WeakKeyDictionary()


def agree_if_due(call: SharedCall, settings: Settings, is_fused: bool = True) -> bool:
    """Whether the call is to be checked. If so, the ranks have confirmed that they make the same one.

    Ask before any other collective of the call, even if it falls back: another rank may have chosen otherwise.
    """
    if is_due := settings.check > 0 and settings.overlaps and _is_due(call, settings):
        state.slow_calls += 1
        _confirm_agreement(call, settings, is_fused)
    return is_due


def _is_due(call: SharedCall, settings: Settings) -> bool:
    """Whether this call is among the first of its shape and settings. It counts the call."""
    counts = _checked.setdefault(call.group, {})
    key = (call.without_group, *_path_settings(settings).values())
    done = counts.get(key, 0)
    if done >= settings.check:
        return False
    counts[key] = done + 1
    if len(counts) > _MOST_SHAPES:
        del counts[next(iter(counts))]
    return True


def _path_settings(settings: Settings) -> dict[str, Any]:
    names = ("backend", "schedule", "chunks", "all_gather_recomputation", "precision", "fused_loss", "moe", "check")
    return {"tune": settings.tune is not None, **{name: getattr(settings, name) for name in names}}


def _confirm_agreement(call: SharedCall, settings: Settings, is_fused: bool) -> None:
    mine = {  # a cause comes before its effects
        **_path_settings(settings),
        "whether mc2 takes the layer": is_fused,
        "call": call.describe(),
        "rows of each rank": list(call.shards),
        "inference": call.is_prefill,
        "needs a weight gradient": call.keep_gathered or call.has_overlapped_work,
        "the adapter's rank": list(call.side_widths),
    }
    try:
        everyone = collectives.share(mine, call.group, call.device)
    except RuntimeError as error:
        raise Mc2RuntimeError(
            f"mc2 check: not every rank joined the check of {call.describe()}. A rank has died, or has another "
            f"--mc2-check, or is running a shape that it has already checked. ({error})"
        ) from error
    for name in mine:
        if any(other[name] != mine[name] for other in everyone):
            views = "; ".join(f"rank {rank} has {other[name]}" for rank, other in enumerate(everyone))
            raise Mc2RuntimeError(
                f"mc2 check: the ranks disagree on {name!r} for {call.describe()}: {views}. "
                "Give every rank of the group the same shapes and settings."
            )


def compare_product(
    call: SharedCall, plan: BackendPlan, a: Operand, b: Operand, side_tensors: Sequence[Tensor], product: Product
) -> None:
    """Raise on every rank if any rank's result is further from the reference than rounding explains."""
    x, w = a.to(call.dtype), b.to(call.dtype)
    faults = [_moved_fault(call, sent, moved) for sent, moved in zip(side_tensors, product.side_tensors, strict=True)]
    if (gathered := product.gathered) is not None:
        gathered = torch.cat(gathered, 1) if isinstance(gathered, Columns) else gathered
        faults.append(_moved_fault(call, x, scaled_like(a, gathered).to(call.dtype)))
    if call.op == GATHER:
        x = reference.move(call, x)
    expected = multiply(x, w, call.new_rows(len(x)))
    sizes = torch.stack([_row_norms(expected), _row_norms(x) * _row_norms(w).norm()], dim=1)
    if call.op != GATHER:
        expected, sizes = reference.move(call, expected), reference.move(call, sizes)
    if call.quantized:
        sizes[:, 0] += sizes[:, 1] / math.sqrt(max(call.k, 1))  # the reference rounds its dequantized operands
    _verdict(call, plan, _fault(product.out, expected, sizes, len(call.shards)) or next(filter(None, faults), None))


def compare_moved(call: SharedCall, plan: BackendPlan, x: Tensor, moved: Tensor) -> None:
    """The same for a transfer with no matmul."""
    _verdict(call, plan, _moved_fault(call, x, moved))


def compare_rows(call: SharedCall, plan: BackendPlan, rows: Tensor, expected: Tensor, exactly: bool = True) -> None:
    """The same for an MoE's rows, which are only moved, or else multiplied on one rank."""
    if exactly:
        is_same = torch.equal(rows.view(torch.int8), expected.view(torch.int8))
        _verdict(call, plan, None if is_same else "the rows that arrived differ")
    else:
        _verdict(call, plan, fault_in_rows(rows, expected))


def fault_in_rows(rows: Tensor, expected: Tensor) -> str | None:
    """How the rows differ by more than one rank's rounding, if they do."""
    return _fault(rows, expected, _row_norms(expected)[:, None].repeat(1, 2), 1)


def _moved_fault(call: SharedCall, x: Tensor, moved: Tensor) -> str | None:
    expected = reference.move(call, x)
    if call.op == GATHER:
        return None if torch.equal(moved.view(torch.int8), expected.view(torch.int8)) else "the gathered rows differ"
    return _fault(moved, expected, reference.move(call, _row_norms(x)[:, None].repeat(1, 2)), len(call.shards))


def _verdict(call: SharedCall, plan: BackendPlan, fault: str | None) -> None:
    faults = collectives.share(fault, call.group, call.device)
    if any(faults):
        where = "; ".join(f"on rank {rank} {fault}" for rank, fault in enumerate(faults) if fault)
        raise Mc2RuntimeError(
            f"mc2 check: backend {plan} differs from the reference for {call.describe()}: {where}. "
            f"Choose another backend, such as --mc2-backend {'pipelined' if plan.backend == 'ascend' else 'reference'}."
        )
    say_once("--mc2-check passed its first call. It goes on for each new shape, and stops the job if one fails.")


def _fault(out: Tensor, expected: Tensor, sizes: Tensor, world: int) -> str | None:
    """Each row is judged alone, so that a wrong row of small values cannot hide among large ones.

    ``sizes`` holds, for each row, the norms of the ranks' products and of their operands, each summed over the ranks.
    Rounding grows with those, not with a result in which the terms may have cancelled.
    """
    if out.shape != expected.shape or out.dtype != expected.dtype:
        return f"the result is {tuple(out.shape)} {out.dtype}, not {tuple(expected.shape)} {expected.dtype}"
    error = _row_norms(_promote(out) - _promote(expected))
    if out.is_floating_point():
        limits = torch.finfo(out.dtype)
        reduced_precision = out.dtype == torch.float32 and out.device.type != "cpu"  # TF32 or HF32 may be on
        eps = torch.finfo(torch.float16).eps if reduced_precision else limits.eps
        underflow = world * limits.tiny * limits.eps * math.sqrt(out.shape[1])
        allowed = 4 * eps * sizes[:, 0] + 16 * torch.finfo(error.dtype).eps * sizes[:, 1] + underflow
        # A row that may overflow, as happens under loss scaling, has no one right value.
        comparable = _promote(expected).isfinite().all(1) & (out.isfinite().all(1) | (sizes[:, 0] < limits.max))
        wrong = comparable & ~(error <= allowed)
    else:
        wrong = (out != expected).any(dim=1)
    if not wrong.any():
        return None
    worst = (error / _row_norms(expected))[wrong].max()
    return f"{int(wrong.sum())} of {len(wrong)} rows are wrong, with a relative error of up to {float(worst):.3g}"


def _promote(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _row_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_promote(matrix), dim=1)

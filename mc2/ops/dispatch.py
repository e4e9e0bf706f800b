"""Chooses a path for each call and runs it.

Every rank must take the same path, or the job hangs. So the choice is made before the transfer, from the ``SharedCall``
and the settings alone: never from strides, a local clock or a caught exception.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mc2.backends import BACKENDS, ascend, ascend_limits, pipelined, reference
from mc2.core import eight_bit, ranges
from mc2.core.call import ASCEND, GATHER, REFERENCE, SCATTER, BackendPlan, Meanwhile, SharedCall
from mc2.core.config import Settings
from mc2.core.eight_bit import Quantized
from mc2.ops import checking, reporting, tuning


def choose(call: SharedCall, settings: Settings) -> tuple[BackendPlan, str]:
    """The fixed rule: the first backend that takes the call, and the reason."""
    if settings.backend == "reference":
        return REFERENCE, "chosen in the settings"
    if settings.backend == "ascend" or (settings.backend == "auto" and call.device.type == "npu"):
        reason = ascend_limits.refusal(call) or ascend_limits.vote(call)
        if reason is None:
            return ASCEND, "within the operators' limits"
    elif settings.backend == "auto":
        reason = f"the tensors are on {call.device.type}, not on an NPU"
    else:
        reason = "chosen in the settings"
    if refusal := pipelined.refusal(call):
        return REFERENCE, refusal
    return pipelined.plan_for(call, settings), reason


def run(
    call: SharedCall, settings: Settings, x: Tensor, w: Tensor | Quantized, meanwhile: Meanwhile = None
) -> tuple[Tensor, Tensor | None]:
    """The call's result, and the gathered input if it asks for that."""
    checked = settings.check and checking.is_due(call, settings)
    if checked:
        checking.confirm_agreement(call, settings)
    plan, reason = choose(call, settings)
    if settings.tune is not None and tuning.applies(call, settings, plan):
        plan, reason = tuning.tuned_plan(call, settings.tune, plan, lambda plan: _execute(call, plan, x, w, None))
    reporting.record(call, plan, reason)
    if ranges.observer is None:
        result = _execute(call, plan, x, w, meanwhile)
    else:
        with ranges.observer(call, plan):
            result = _execute(call, plan, x, w, meanwhile)
    if checked:
        checking.compare_with_reference(call, plan, *_as_floats(call, x, w), *result)
    return result


def start_all_gather(call: SharedCall, settings: Settings, x: Tensor) -> Callable[[], Tensor]:
    """Begin a gather that has no matmul of its own, and return the function that waits for it."""
    if settings.backend == "reference" or pipelined.refusal(call):
        gathered = reference.all_gather(call, x)
        return lambda: gathered
    return pipelined.start_all_gather(call, pipelined.plan_for(call, settings), x).wait


def _execute(
    call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor | Quantized, meanwhile: Meanwhile
) -> tuple[Tensor, Tensor | None]:
    if isinstance(w, Quantized):
        if plan == ASCEND:
            return ascend.multiply_int8(call, eight_bit.quantize_rows(x, torch.int8), w), None
        # The portable path moves eight bits where it gathers, and multiplies the dequantized values.
        if call.op == GATHER:
            x, w = eight_bit.pack(eight_bit.quantize_rows(x, w.values.dtype)), w.to(call.dtype)
        else:
            x, w = _as_floats(call, x, w)
    backend = BACKENDS[plan.backend]
    if call.op == GATHER:
        return backend.all_gather_matmul(call, plan, x, w)
    if call.op == SCATTER:
        return backend.matmul_reduce_scatter(call, plan, x, w, meanwhile), None
    return backend.matmul_all_reduce(call, plan, x, w), None


def _as_floats(call: SharedCall, x: Tensor, w: Tensor | Quantized) -> tuple[Tensor, Tensor]:
    """The values that the call multiplies. A scatter's input is rounded only to match the vendor's int8 operator."""
    if not isinstance(w, Quantized):
        return x, w
    if call.op == GATHER or call.quantized == torch.int8:
        x = eight_bit.quantize_rows(x, w.values.dtype).to(x.dtype)
    return x, w.to(x.dtype)

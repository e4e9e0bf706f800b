"""Where every host's layer arrives: apply its parts, and then call the one linear or the package's own code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.autograd.functions import linear
from mc2.autograd.linear import Recomputation, carry
from mc2.autograd.passes import LOCAL, Layout, LinearOptions
from mc2.autograd.precision import FP8, Precision
from mc2.core import fp8, patch_state
from mc2.core.call import GATHER, REFERENCE, SCATTER, ParallelContext
from mc2.core.config import current_settings
from mc2.core.errors import Mc2ValueError
from mc2.layers import fp8_rules
from mc2.ops.unfused import Unfused

DISABLED = "mc2 is disabled"


class LayerCall(NamedTuple):
    """What a host says of one call, read from the layer as it is set right now."""

    module: Any  # None for a caller that no host knows
    layout: Layout  # of the code that mc2 would replace, which is LOCAL if the transfer comes later
    group: ProcessGroup
    accumulate_main_grad: bool = False
    refusal: str | None = None  # why the call stays with the package's own code
    exposed: str | None = None  # the transfer that then overlaps nothing
    inference: bool = False


class LowRankUpdate(Protocol):
    def down(self, call: LayerCall, x: Tensor, recomputation: Recomputation | None, /) -> Tensor:
        """A rider for the base's transfer."""

    def up(self, call: LayerCall, out: Tensor, side_tensor: Tensor, /) -> Tensor:
        """Add the update to ``out``, in place."""


class AddOns(NamedTuple):
    precision: Precision | None = None
    adapter: LowRankUpdate | None = None


NO_ADDONS = AddOns()

# A package's forward takes no further argument, so these two pass through it from a caller up the stack.
_recomputation: ContextVar[tuple[Tensor, int, Recomputation] | None] = ContextVar("mc2 recipe", default=None)
_left_to_stock: ContextVar[LayerCall | None] = ContextVar("mc2 stock call", default=None)


def addons_of(module: Any) -> Any:
    return NO_ADDONS if module is None else vars(module).get("mc2_addons", NO_ADDONS)


def run(
    call: LayerCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stock: Callable[[], Tensor] | None,
    update: LowRankUpdate | None = None,
) -> Tensor:
    """The order is fixed: the adapter's first factor, the base, and the adapter's second factor.

    ``stock`` is the package's own code, or None if that cannot take the call, as with a weight in another precision.
    ``update`` is another package's adapter, for a layer that has none of mc2's.
    """
    module, layout, group, accumulate_main_grad, refusal, _, inference = call
    if patch_state.reached is not None:
        patch_state.reached.update((id(module), id(weight)))
    precision, adapter = addons = addons_of(module)
    if addons is not NO_ADDONS:
        if weight is module.weight:
            vars(module)["mc2_has_run"] = True
        elif update is None:
            adapter = None  # a slice of the weight, or another one
    if update is not None:
        if adapter is not None:
            raise Mc2ValueError("a layer has both mc2's LoRA and another package's. Use one of them.")
        adapter = update
    name = "" if module is None else vars(module).get("mc2_name", "")
    parallel = ParallelContext(group, current_settings(), None, name, inference)
    made = _recomputation.get()
    recomputation = made[2] if made is not None and made[0] is x and made[1] == x._version else None
    side_tensor = None if adapter is None else adapter.down(call, x, recomputation)
    if refusal is None or stock is None:
        if parallel.settings.precision == "fp8" and precision is None and fp8_rules.covers(module):
            precision = FP8
        if layout is LOCAL:
            _unfused(call, name, x, weight, precision is FP8).record(REFERENCE, refusal or "")
        options = LinearOptions(layout, parallel, accumulate_main_grad, precision)
        if side_tensor is None:
            return linear(x, weight, bias, options, recomputation)
        out, *moved = linear(x, weight, bias, options, recomputation, side_tensor)
    else:
        is_counted = refusal is not DISABLED and _left_to_stock.get() is None
        token = _left_to_stock.set(call)
        try:
            out = _unfused(call, name, x, weight).run(stock, refusal) if is_counted else stock()
        finally:
            _left_to_stock.reset(token)
        if side_tensor is None:
            return out
        # The package's result may be a view, or saved for backward.
        out, moved = out.clone(memory_format=torch.contiguous_format), [carry(side_tensor, layout, parallel)]
    return adapter.up(call, out, *moved) if moved else out


def _unfused(call: LayerCall, name: str, x: Tensor, weight: Tensor, in_fp8: bool = False) -> Unfused:
    """The package's own code hides a trainable column layer's backward transfers behind its two matmuls."""
    (n, k), forward = weight.shape, call.exposed
    rows = x.shape[:-1].numel() * (call.group.size() if forward == GATHER else 1)
    is_frozen = x.requires_grad and not weight.requires_grad
    backward = GATHER if forward == SCATTER else call.layout.backward if is_frozen else None
    quantized = fp8.VALUES if in_fp8 else weight.dtype if weight.itemsize == 1 else None
    return Unfused(
        name,
        call.group,
        rows,
        k,
        n,
        x,
        (forward,) if forward else (),
        (backward,) if backward else (),
        quantized,
        in_fp8,
    )


def is_running(module: Any) -> bool:
    """Whether this is the layer's own code, called by ``run``, which must not be entered a second time."""
    call = _left_to_stock.get()
    return call is not None and call.module is module


@contextmanager
def recomputed_by(recomputation: Recomputation, x: Tensor) -> Iterator[None]:
    """A layer that gets this very ``x`` in the block, unchanged, saves the recipe in its place."""
    token = _recomputation.set((x, x._version, recomputation))
    try:
        yield
    finally:
        _recomputation.reset(token)

"""The host for Megatron's ``ColumnParallelLinear`` and ``RowParallelLinear``.

Both are entered at their matmul, ``_forward_impl``, which keeps Megatron's handling of tied weights and
``gather_output``. A row layer is first offered at ``forward``, because its transfer is a separate call.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mc2.autograd.passes import COLUMN, COLUMN_WHOLE_SEQUENCE, LOCAL, ROW, ROW_WHOLE_SEQUENCE, Layout
from mc2.core import state
from mc2.core.errors import Mc2RuntimeError, Mc2ValueError
from mc2.core.modules import copy_with
from mc2.core.origin import unwrapped
from mc2.core.patching import Patch
from mc2.layers import fp8_rules
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.run import (
    LayerCall,
    LayerFacts,
    NothingToHide,
    addons_of,
    is_plain,
    is_running,
    may_have_precision,
    run,
)
from mc2.ops.fallback import with_later_transfer

_MATMUL = "_forward_impl"
Lookup = Callable[[], Any]
"""Gives the attribute that an entry stands for. ``enable()`` or another package may change it later."""


def is_column(module: Any) -> bool | None:
    if rules.LAYERS in sys.modules and isinstance(module, rules.classes()):
        return isinstance(module, rules.classes()[0])
    return None


def facts(layer: Any) -> LayerFacts:
    normalize = (lambda x: layer.normalize(x)) if hasattr(layer, "layer_norm_weight") else None  # as in mc2's spec
    return LayerFacts(layer.input_size, layer.output_size, layer.is_expert, normalize)


def describe(layer: Any) -> LayerCall:
    own = vars(layer)
    group = rules.group_in(own)
    layout = layout_of(own, group, "input_is_parallel" not in own)
    return LayerCall(layer, layout, group, own["gradient_accumulation_fusion"], None, None, is_inference(layer, layout))


def layout_of(switches: dict[str, Any], group: Any, is_column: bool) -> Layout:
    """``switches`` are the attributes of a layer that is built as Megatron's are."""
    if switches.get("explicit_expert_comm") or group is None or group.size() == 1:
        return LOCAL
    if switches["sequence_parallel"]:
        return COLUMN if is_column else ROW
    if is_column:
        return LOCAL if switches.get("disable_grad_reduce") else COLUMN_WHOLE_SEQUENCE
    return ROW_WHOLE_SEQUENCE


def is_inference(layer: Any, layout: Layout) -> bool:
    # A recomputed forward also runs under no_grad, but in training mode.
    return layout is ROW_WHOLE_SEQUENCE and not (layer.training or torch.is_grad_enabled())


def entered(cls: type) -> type:
    return _entered(next(own for own in rules.classes() if issubclass(cls, own)))


@functools.cache
def _entered(cls: Any) -> type:
    entries: dict[str, Any] = {_MATMUL: _matmul_entry(lambda: inspect.getattr_static(cls, _MATMUL, None))}
    if cls is rules.classes()[1]:
        entries["forward"] = _row_entry(lambda: cls.forward)
    return type(cls.__name__, (cls,), entries)


def at_matmul(layer: Any, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Stands for one of Megatron's two linear functions. ``layer`` is None if the caller is not known."""
    if not state.overlaps and is_plain(layer):
        return stock(*args, **kwargs)
    if is_dynamo_compiling():  # the graph breaks here: the choice reads live attributes, and main_grad is a side effect
        return _uncompiled_matmul(layer, stock, *args, **kwargs)
    options = dict(zip(rules.defaults(stock), args, strict=False), **kwargs) if args else kwargs
    try:
        x, weight, bias, accumulates, all_reduces, gathers = rules.read_required(options)
    except KeyError:  # Megatron's own function raises the error
        return stock(*args, **kwargs)
    if layer is not None and is_running(layer):
        return stock(*args, **kwargs)
    if "output_dtype" in options and options["output_dtype"] not in (None, x.dtype) and addons_of(layer).precision:
        raise Mc2ValueError("a quantized layer takes no output_dtype. Leave it unquantized.")
    group = options.get("tp_group") or rules.group_in({} if layer is None else vars(layer))
    refusal: str | None
    if gathers == all_reduces or group is None or group.size() == 1:
        layout, whole = LOCAL, LOCAL if layer is None else describe(layer).layout
        refusal, exposed = rules.why_local(layer, group, whole in (ROW, ROW_WHOLE_SEQUENCE)), whole.forward
    else:
        layout = COLUMN if gathers else COLUMN_WHOLE_SEQUENCE
        exposed, is_hidden = layout.forward, all_reduces and weight.requires_grad
        refusal = rules.ALREADY_HIDDEN if is_hidden else rules.matmul_refusal(layer, stock, options)
    if type(refusal) is NothingToHide and fp8_rules.is_on():  # mc2 would compute it all the same
        refusal = rules.matmul_refusal(layer, stock, options) or refusal
    call = LayerCall(layer, layout, group, accumulates, refusal, exposed)
    return run(call, x, weight, bias, lambda: stock(*args, **kwargs))


def _row(layer: Any, forward: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The layer's result, or None to leave it to Megatron's ``forward``, whose matmul then records the reason."""
    call, weight, bias = describe(layer), layer.weight, layer.bias
    if call.layout is LOCAL or rules.row_refusal(layer, forward, call.group, weight, bias):
        return None
    if rules.reads_unknown_globals(forward):
        return _row_inside(forward, call, x)
    bias, returned_bias = (None, bias) if layer.skip_bias_add else (bias, None)
    return run(call, x, weight, bias, None), returned_bias


def _row_inside(forward: Any, call: LayerCall, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """A ``forward`` with code that mc2 has never seen must run. It is told that its caller makes the transfer."""
    layer = call.module

    def matmul(**options: Any) -> Tensor:
        if refusal := rules.matmul_refusal(None, getattr(sys.modules[rules.LAYERS], rules.TRAINABLE), options):
            raise Mc2RuntimeError(f"in this Megatron's row layer, {refusal}. Upgrade mc2, or drop --use-mc2.")
        return run(call, options["input"], options["weight"], options["bias"], None)

    out, bias = unwrapped(forward)(
        copy_with(layer, explicit_expert_comm=True, skip_bias_add=True, mc2_matmul=matmul), x
    )
    return (out, bias) if layer.skip_bias_add or bias is None else (out + bias, None)


_uncompiled_matmul, _uncompiled_row = torch.compiler.disable(at_matmul), torch.compiler.disable(_row)


class _MatmulProperty(property):
    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """For a subclass that calls the method through Megatron's class."""
        return self.__get__(layer)(*args, **kwargs)


def _matmul_entry(stock: Lookup) -> property:
    """A property, because Megatron 0.12 assigns its own function to this name in every forward."""

    def read(layer: Any) -> Callable[..., Tensor]:
        if is_dynamo_compiling():  # Dynamo would read the layer's attribute through this again
            return uncompiled_read(layer)
        if "mc2_matmul" in (own := vars(layer)):
            return own["mc2_matmul"]
        matmul = own.get(_MATMUL) or stock().__get__(layer)
        return matmul if type(matmul) is rules.Entry else rules.Entry(at_matmul, layer, matmul)

    uncompiled_read = torch.compiler.disable(read)
    return _MatmulProperty(read, lambda x, value: vars(x).update({_MATMUL: value}), lambda x: vars(x).pop(_MATMUL))


def _row_entry(stock: Lookup) -> Callable[..., Any]:
    @functools.wraps(stock())
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == 1 and (state.overlaps or may_have_precision(layer)):
            x = args[0] if args else kwargs["input_"]
            result = (_uncompiled_row if is_dynamo_compiling() else _row)(layer, stock(), x)
            if result is not None:
                return result
            if not (layer.is_expert or is_dynamo_compiling()):
                return with_later_transfer(stock(), layer, *args, **kwargs)
        return stock()(layer, *args, **kwargs)

    return forward


_COLUMN, _ROW = f"{rules.LAYERS}:ColumnParallelLinear", f"{rules.LAYERS}:RowParallelLinear"
PATCHES = [
    Patch(f"{_COLUMN}.{_MATMUL}", lambda stock: _matmul_entry(lambda: stock), "fuses it with its gather", adds=True),
    Patch(f"{_ROW}.{_MATMUL}", lambda stock: _matmul_entry(lambda: stock), "applies its add-ons", adds=True),
    Patch(f"{_ROW}.forward", lambda stock: _row_entry(lambda: stock), "fuses the matmul with its scatter"),
]

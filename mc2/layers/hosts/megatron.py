"""The host for Megatron's ``ColumnParallelLinear`` and ``RowParallelLinear``.

Both are entered at their matmul, ``_forward_impl``, which keeps Megatron's handling of tied weights and
``gather_output``. A row layer is first offered at ``forward``, because its transfer is a separate call.
"""

import functools
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mc2.autograd.passes import COLUMN, COLUMN_WHOLE_SEQUENCE, LOCAL, ROW, ROW_WHOLE_SEQUENCE
from mc2.core import patch_state
from mc2.core.errors import Mc2ValueError
from mc2.layers import fp8_rules
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.run import DISABLED, NO_ADDONS, LayerCall, addons_of, is_running, run

_MATMUL = "_forward_impl"


def is_column(module: Any) -> bool | None:
    if rules.LAYERS in sys.modules and isinstance(module, rules.classes()):
        return isinstance(module, rules.classes()[0])
    return None


def describe(layer: Any) -> LayerCall:
    own = vars(layer)
    group = own.get("tp_group") or global_group(own["is_expert"])
    if own.get("explicit_expert_comm") or group is None or group.size() == 1:
        layout = LOCAL
    elif "input_is_parallel" in own:
        layout = ROW if own["sequence_parallel"] else ROW_WHOLE_SEQUENCE
    elif own["sequence_parallel"]:
        layout = COLUMN
    else:
        layout = LOCAL if own.get("disable_grad_reduce") else COLUMN_WHOLE_SEQUENCE
    # A recomputed forward also runs under no_grad, but in training mode.
    inference = layout is ROW_WHOLE_SEQUENCE and not (layer.training or torch.is_grad_enabled())
    return LayerCall(layer, layout, group, own["gradient_accumulation_fusion"], inference=inference)


def enter_all(stack: ExitStack) -> None:
    for cls in rules.classes():
        for name, entry in _entries(cls, dict(_attributes(cls))).items():
            patch_state.replace(stack, cls, name, entry)


def entered(cls: type) -> type:
    return _entered(next(own for own in rules.classes() if issubclass(cls, own)))


def at_matmul(layer: Any, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Stands for one of Megatron's two linear functions. ``layer`` is None if the caller is not known."""
    if patch_state.undo is None and addons_of(layer) is NO_ADDONS:
        return stock(*args, **kwargs)
    # Under torch.compile the graph breaks here: the choice reads live attributes, and main_grad is a side effect.
    return (_uncompiled_matmul if is_compiling() else _matmul)(layer, stock, args, kwargs)


def _matmul(layer: Any, stock: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    options = dict(zip(rules.defaults(stock), args, strict=False), **kwargs) if args else kwargs
    if not options.keys() >= rules.REQUIRED or (layer is not None and is_running(layer)):
        return stock(*args, **kwargs)
    x, weight, bias = options["input"], options["weight"], options["bias"]
    own = {} if layer is None else vars(layer)
    group = options.get("tp_group") or own.get("tp_group") or global_group(own.get("is_expert", False))
    refusal: str | None
    if options["sequence_parallel"] == options["allreduce_dgrad"] or group is None or group.size() == 1:
        layout, whole = LOCAL, None if layer is None else describe(layer)
        refusal = rules.why_local(layer, group, whole is not None and whole.layout in (ROW, ROW_WHOLE_SEQUENCE))
        exposed = None if whole is None else whole.layout.forward
    else:
        layout = COLUMN if options["sequence_parallel"] else COLUMN_WHOLE_SEQUENCE
        refusal, exposed = rules.column_refusal(layer, stock, options), layout.forward
    if needs_mc2 := addons_of(layer).precision is not None:
        if weight is not layer.weight or options.get("output_dtype") not in (None, x.dtype):
            raise Mc2ValueError("a quantized layer takes no other weight and no output_dtype. Leave it unquantized.")
    elif patch_state.undo is None:
        refusal = DISABLED
    elif isinstance(refusal, fp8_rules.NothingToHide) and fp8_rules.covers(layer):
        refusal = rules.matmul_refusal(layer, stock, options) or refusal
        needs_mc2 = isinstance(refusal, fp8_rules.NothingToHide)
    call = LayerCall(layer, layout, group, options["gradient_accumulation_fusion"], refusal, exposed)
    return run(call, x, weight, bias, None if needs_mc2 else lambda: stock(*args, **kwargs))


def _row(layer: Any, forward: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The layer's result, or None to leave it to Megatron's ``forward``, whose matmul then records the reason."""
    call, weight, bias = describe(layer), layer.weight, layer.bias
    if call.layout is LOCAL or rules.row_refusal(layer, forward, call.group, weight, bias):
        return None
    bias, returned_bias = (None, bias) if layer.skip_bias_add else (bias, None)
    return run(call, x, weight, bias, None), returned_bias


_uncompiled_matmul, _uncompiled_row = torch.compiler.disable(_matmul), torch.compiler.disable(_row)


class _MatmulProperty(property):
    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """For a subclass that calls the method through Megatron's class."""
        return self.__get__(layer)(*args, **kwargs)


def _entries(cls: type, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that lead the layers of ``cls`` to ``run``. ``inherited`` holds those that they stand for."""

    def matmul(layer: Any) -> Callable[..., Tensor]:
        stock = vars(layer).get(_MATMUL) or inherited[_MATMUL].__get__(layer)
        return stock if type(stock) is rules.Entry else rules.Entry(at_matmul, layer, stock)

    uncompiled_matmul = torch.compiler.disable(matmul)  # Dynamo would read the layer's attribute through this again

    @functools.wraps(inherited["forward"])
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == 1 and (patch_state.undo is not None or addons_of(layer).precision is not None):
            x = args[0] if args else kwargs["input_"]
            result = (_uncompiled_row if is_compiling() else _row)(layer, inherited["forward"], x)
            if result is not None:
                return result
        return inherited["forward"](layer, *args, **kwargs)

    # A property, because Megatron 0.12 assigns its own function to this name in every forward.
    entry = _MatmulProperty(
        lambda layer: (uncompiled_matmul if is_compiling() else matmul)(layer),
        lambda layer, value: vars(layer).update({_MATMUL: value}),
        lambda layer: vars(layer).pop(_MATMUL),
    )
    return {_MATMUL: entry} if cls is rules.classes()[0] else {_MATMUL: entry, "forward": forward}


@functools.cache
def _entered(cls: type) -> type:
    return type(cls.__name__, (cls,), _entries(cls, _attributes(cls)))


def _attributes(cls: type) -> Mapping[str, Any]:
    """A live view, since ``enable()`` or another package may change the class later."""
    return ChainMap(*map(vars, cls.__mro__))  # type: ignore[arg-type]


def global_group(is_expert: bool) -> Any:
    """Before Megatron 0.13 a layer does not hold its group."""
    state = sys.modules["megatron.core.parallel_state"]
    get = state.get_expert_tensor_parallel_group if is_expert else state.get_tensor_model_parallel_group
    return get(check_initialized=False)

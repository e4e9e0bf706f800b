"""What mc2 knows of Megatron's linears, and why a given call is left to Megatron's own code."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.core.errors import Mc2RuntimeError, Mc2ValueError
from mc2.core.origin import defining_module, names_read, own_class, replaced_by
from mc2.layers.run import NO_ADDONS, NothingToHide, addons_of

LAYERS = "megatron.core.tensor_parallel.layers"
TRAINABLE, FROZEN = "linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight"

ONE_RANK = "the tensor-parallel size is 1, so a linear has no transfer"
_NO_TRANSFER_HERE = "the layer's caller makes the transfer, or sequence parallelism is switched off on it"
OF_AN_EXPERT = NothingToHide("an expert's transfers are made by its MoE layer")
ALREADY_HIDDEN = NothingToHide(
    "without --sequence-parallel, Megatron already hides this all-reduce behind the weight gradient"
)
REPLACED = "another package has replaced the layer's matmul or its forward"
_SHARED_EXPERT = "MindSpeed's --moe-fb-overlap makes the shared expert's transfers itself"
_UNALIGNED = "MindSpeed's --unaligned-linear splits the sequence unevenly"
_QAT = "MindSpeed's --qat-scheme quantizes the weight inside Megatron's matmul"
# MindSpeed's patches to Megatron's autograd function that a fused call does without. The first keeps main_grad
# through saved-tensor hooks, as mc2 does. The second puts off the weight gradient, which mc2 computes at once.
_DISPENSABLE = ("mindspeed.core.memory.common", "mindspeed.core.transformer.moe.moe_feature.fb_overlap.modules.layers")
# ms-swift wraps the trainable function in one that sends a frozen weight to the other, as mc2 would.
_CHOOSES_BY_WEIGHT = "swift.model.npu_patch.mindspeed"

_PLAIN_TENSORS = (torch.nn.Parameter, Tensor)
_REQUIRED = ("input", "weight", "bias", "gradient_accumulation_fusion", "allreduce_dgrad", "sequence_parallel")
read_required = operator.itemgetter(*_REQUIRED)
_KNOWN_OPTIONS = {*_REQUIRED, "tp_group", "grad_output_buffer", "wgrad_deferral_limit", "async_grad_allreduce"}

# What RowParallelLinear.forward reads from its layer, its config and its module in the releases that mc2 knows.
_REQUIRED_OF_ROW = frozenset(("weight", "bias", "skip_bias_add", "sequence_parallel", "explicit_expert_comm"))
_KNOWN_TO_ROW = _REQUIRED_OF_ROW | {
    *(TRAINABLE, FROZEN, "_forward_impl", "config", "tp_group", "input_is_parallel", "gradient_accumulation_fusion"),
    *("_cpu_offloading_context", "cpu_offloading", "cpu_offloading_activations", "HAVE_TE", "gtp_remat_size"),
    *("scatter_to_tensor_model_parallel_region", "reduce_from_tensor_model_parallel_region"),
    *("reduce_scatter_to_sequence_parallel_region", "use_ordered_tp_reduce", "torch", "activation_offloading"),
}


class Entry(functools.partial[Tensor]):
    """Stands for a layer's matmul. Its arguments are the layer and that matmul."""


def require_known_internals(layers: ModuleType) -> None:
    names = (TRAINABLE, FROZEN, "ColumnParallelLinear", "RowParallelLinear")
    missing = [name for name in names if not hasattr(layers, name)]
    if not missing:
        for name in (TRAINABLE, FROZEN):
            parameters = inspect.signature(getattr(layers, name)).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                missing += [f"{name}({argument})" for argument in sorted(_REQUIRED - parameters.keys())]
        read = _names_read(classes()[1].forward) or _REQUIRED_OF_ROW
        missing += [f"RowParallelLinear.{name}" for name in sorted(_REQUIRED_OF_ROW - read)]
    if missing:
        version = getattr(sys.modules["megatron.core"], "__version__", "of unknown version")
        raise Mc2RuntimeError(
            f"mc2 does not recognise megatron-core {version}: {layers.__name__} lacks {', '.join(missing)}. "
            "Use megatron-core 0.12.1 to 0.21, upgrade mc2, or drop --use-mc2."
        )


def why_local(layer: Any, group: ProcessGroup | None, is_refused_row: bool) -> str:
    """Why a matmul has no transfer for mc2 to take."""
    return NothingToHide(_why_local(layer, group, is_refused_row))


def _why_local(layer: Any, group: ProcessGroup | None, is_refused_row: bool) -> str:
    if layer is not None and layer.is_expert:
        return OF_AN_EXPERT
    if group is None or group.size() == 1:
        jobs_group = group_in({})
        return ONE_RANK if jobs_group is None or jobs_group.size() == 1 else "the layer's own group has one rank"
    if is_refused_row:
        refusal = row_refusal(layer, classes()[1].forward, group, layer.weight, layer.bias)
        return refusal or "the layer's forward is not Megatron's plain one"
    return _NO_TRANSFER_HERE


def matmul_refusal(layer: Any, stock: Callable[..., Tensor], options: dict[str, Any]) -> str | None:
    """What one of Megatron's two linear functions would do with these arguments that mc2's linear would not."""
    if options.get("grad_output_buffer") is not None:
        return "the weight gradient is deferred (--defer-embedding-wgrad-compute)"
    for name in () if _KNOWN_OPTIONS.issuperset(options) else options.keys() - _KNOWN_OPTIONS:
        value, default = options[name], defaults(stock).get(name, inspect.Parameter.empty)
        is_default = value is default or (isinstance(value, int | float | str) and value == default)
        if not is_default and not (name == "output_dtype" and value == options["input"].dtype):
            return _why_patched() or in_use(name)
    if layer is not None and not _is_megatrons(stock):
        return _why_patched() or REPLACED
    return shared_expert_refusal(layer) or operand_refusal(options["weight"], options["bias"])


def shared_expert_refusal(layer: Any) -> str | None:
    """MindSpeed swaps two collectives around this column layer, to hand in its input and take out its gradient."""
    if "fb_overlap" not in getattr(vars(torch.distributed).get("_all_gather_base"), "__module__", ""):
        return None
    if addons_of(layer) is not NO_ADDONS:
        raise Mc2ValueError(
            f"{_SHARED_EXPERT}, and would lose the input gradient of an adapted or quantized one. "
            "Drop --moe-fb-overlap."
        )
    return _SHARED_EXPERT


def row_refusal(layer: Any, forward: Any, group: ProcessGroup, weight: Tensor, bias: Tensor | None) -> str | None:
    """``forward`` is the code that a fused call would skip."""
    own, config = vars(layer), layer.config
    if config.sequence_parallel and not own["sequence_parallel"]:
        return _NO_TRANSFER_HERE
    if not own["input_is_parallel"]:
        return "the layer splits its own input"
    if getattr(config, "_cpu_offloading_context", None) is not None:
        return in_use("cpu_offloading")
    if refusal := sum_refusal(layer, group, weight.dtype if weight.itemsize > 1 else config.params_dtype):
        return refusal
    names = _names_read(forward)
    # Megatron 0.12 looks its function up in every forward. Later releases ask the layer.
    if names is None or not _is_megatrons(None if TRAINABLE in names else layer._forward_impl):
        return REPLACED
    for name in names - _KNOWN_TO_ROW:
        if is_set(getattr(layer, name, None)) or is_set(getattr(config, name, None)):
            return in_use(name)
    return operand_refusal(weight, None if own["skip_bias_add"] else bias)


def sum_refusal(layer: Any, group: ProcessGroup, dtype: torch.dtype) -> str | None:
    """For a layer that sums over its group: a row layer, or the embedding."""
    if vars(layer).get("gtp_remat_size", 1) != 1:
        return in_use("gtp_remat_size")
    is_ordered = vars(sys.modules[LAYERS]).get("use_ordered_tp_reduce")
    return "Megatron's ordered reduction is on" if is_ordered and is_ordered(group, dtype) else None


@functools.lru_cache(maxsize=8)
def reads_unknown_globals(forward: Any) -> bool:
    return not (names_read(forward) - _KNOWN_TO_ROW).isdisjoint(vars(sys.modules[LAYERS]))


def group_in(switches: dict[str, Any]) -> Any:
    """The group that a layer with these attributes uses. Before Megatron 0.13 a layer does not hold it."""
    if group := switches.get("tp_group"):
        return group
    kind = "expert_tensor" if switches.get("is_expert") else "tensor_model"
    return getattr(sys.modules["megatron.core.parallel_state"], f"get_{kind}_parallel_group")(check_initialized=False)


def classes() -> tuple[Any, Any]:
    """Megatron's column and row layers."""
    layers = sys.modules[LAYERS]
    return own_class(layers.ColumnParallelLinear, LAYERS), own_class(layers.RowParallelLinear, LAYERS)


def defaults(stock: Callable[..., Tensor]) -> dict[str, Any]:
    """The arguments of the function behind ``stock``, in order."""
    return _defaults(getattr(sys.modules[LAYERS], TRAINABLE) if type(stock) is MethodType else stock)


@functools.lru_cache(maxsize=8)
def _defaults(function: Callable[..., Tensor]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def _is_megatrons(matmul: Any) -> bool:
    """Whether calling it would end in one of Megatron's two linear functions, and do nothing else."""
    if type(matmul) is Entry:
        matmul = matmul.args[1]
    if matmul is None or type(matmul) is MethodType:  # which looks the two up by their names
        layers = vars(sys.modules[LAYERS])
        return _are_unchanged(matmul and matmul.__func__, layers[TRAINABLE], layers[FROZEN])
    return _are_unchanged(matmul)


@functools.lru_cache(maxsize=16)
def _are_unchanged(*functions: Any) -> bool:
    are_here = all(defining_module(function) in (LAYERS, _CHOOSES_BY_WEIGHT) for function in functions if function)
    return are_here and replaced_by(*functions, known=(_CHOOSES_BY_WEIGHT,)) is None


def in_use(option: str) -> str:
    return f"{option} is in use, which mc2 leaves to Megatron"


def operand_refusal(weight: Tensor, bias: Tensor | None) -> str | None:
    return tensor_refusal(weight, bias) or _why_patched()


def tensor_refusal(weight: Tensor, bias: Tensor | None) -> str | None:
    """It holds for any package's linear."""
    if type(weight) not in _PLAIN_TENSORS or hasattr(weight, "__fsdp_param__"):
        return "the weight is managed by Megatron-FSDP or is a tensor subclass"
    if bias is not None and bias.dtype != weight.dtype and weight.itemsize > 1:
        return "the bias and the weight differ in dtype"
    invariant = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    if invariant is not None and invariant.is_batch_invariant_mode_enabled():
        return "batch-invariant mode is on"
    return None


def _why_patched() -> str | None:
    """Whether another package has changed the code that a fused call would skip."""
    layers = sys.modules[LAYERS]
    trainable, frozen = layers.LinearWithGradAccumulationAndAsyncCommunication, layers.LinearWithFrozenWeight
    sums = layers.reduce_scatter_to_sequence_parallel_region, layers.reduce_from_tensor_model_parallel_region
    return _why_changed(
        layers.RowParallelLinear, trainable.forward, trainable.backward, frozen.forward, frozen.backward, *sums
    )


@functools.lru_cache(maxsize=8)
def _why_changed(row_class: type, *skipped: Any) -> str | None:
    if "unaligned_layers" in row_class.__module__:
        return _UNALIGNED
    if other := replaced_by(*skipped, known=_DISPENSABLE):
        return _QAT if ".qat." in other else f"{other} has changed Megatron's matmul or its transfer"
    return None


def is_set(value: Any) -> bool:
    return isinstance(value, Tensor) or bool(value)


@functools.lru_cache(maxsize=8)
def _names_read(forward: Any) -> frozenset[str] | None:
    """None if another package's code stands in place of Megatron's ``forward``, or around it."""
    return names_read(forward) if defining_module(forward) == LAYERS else None

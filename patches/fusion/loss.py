"""``--mc2-fused-loss``: a GPTModel's output layer passes its operands on to the loss, in place of the logits."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from mc2.autograd.loss import cross_entropy
from mc2.autograd.passes import COLUMN, COLUMN_WHOLE_SEQUENCE, LOCAL, LinearOptions
from mc2.core import state
from mc2.core.call import ParallelContext
from mc2.core.config import current_settings
from mc2.core.modules import with_forward
from mc2.core.origin import defining_module, names_read, replaced_by
from mc2.core.patching import Feature
from mc2.layers.hosts import describe
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.run import NO_ADDONS, addons_of
from mc2.layers.vocabulary import PaddingMask, words_of
from mc2.ops.fallback import Refusal, fall_back, fuses

_GPT = "megatron.core.models.gpt.gpt_model"
_LANGUAGE = "megatron.core.models.common.language_module.language_module"
_LOSS = "compute_language_model_loss"
_NAME = "loss"  # in the report
_NOT_MEGATRONS = "the model's forward is not that of Megatron's GPTModel, and may read the logits"
# They mask by multiplying, which an NPU does faster.
_SAME_ENTROPY = ("mindspeed.core.tensor_parallel.cross_entropy", "mindspeed_llm.core.tensor_parallel.cross_entropy")
# A forward pre-hook still runs, and Megatron's DDP needs its own to.
_HOOKS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
FEATURE = Feature("the fused loss", asked_by=["fused_loss"])


class LogitsLeftOutByFusedLoss(NamedTuple):
    """No tensor, so that code which mc2 did not expect fails with this name, and computes nothing wrong."""

    x: Tensor
    weight: Tensor
    options: LinearOptions
    words: int | None


class _OutputLayer(functools.partial[Any]):
    """Stands for the output layer's ``forward`` during one call of the model."""


def _is_on() -> bool:
    return current_settings().fused_loss and state.enabled


@FEATURE.wraps(f"{_GPT}:GPTModel.forward", "has the output layer pass on its operands", before="0.13")
@FEATURE.wraps(f"{_GPT}:GPTModel._postprocess", "has the output layer pass on its operands", since="0.13")
def _call_output_layer(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """``stock`` is the model's method that calls the output layer, and then the loss."""
    if _is_on() and model.post_process and defining_module(stock) == _GPT:
        return _with_operands_as_logits(stock, model, *args, **kwargs)
    return stock(model, *args, **kwargs)


@torch.compiler.disable(recursive=False)
def _with_operands_as_logits(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    reason = _why_logits_are_wanted(model, inspect.signature(stock).bind(model, *args, **kwargs).arguments)
    with with_forward(model.output_layer, _OutputLayer(_output_layer, model, reason, model.output_layer.forward)):
        return stock(model, *args, **kwargs)


@torch.compiler.disable
def _output_layer(
    model: Any, reason: str | None, stock: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    layer = model.output_layer
    weight: Any = layer.weight if reason is None and kwargs.get("weight") is None else kwargs.get("weight")
    reason = reason or _why_matmul_is_megatrons(layer, x, weight, kwargs)
    if not fuses(reason):
        return fall_back(lambda: stock(x, *args, **kwargs), _refusal(reason, model, x) if reason else None)
    call = describe(layer)
    layout = COLUMN if call.layout is LOCAL else call.layout  # on one rank
    parallel = ParallelContext(call.group, current_settings(), layer=_NAME)
    options = LinearOptions(layout, parallel, call.accumulate_main_grad)
    return LogitsLeftOutByFusedLoss(x, weight, options, words_of(layer)), None


@FEATURE.wraps(f"{_LANGUAGE}:LanguageModule.{_LOSS}", "computes the loss from those operands")
def _loss(stock: Callable[..., Any], model: Any, labels: Tensor, logits: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(logits, LogitsLeftOutByFusedLoss):
        return _fused(labels, logits)
    if _is_on() and not isinstance(getattr(getattr(model, "output_layer", None), "forward", None), _OutputLayer):
        torch.compiler.disable(Refusal.record)(_refusal(_NOT_MEGATRONS, model, logits))
    return stock(model, labels, logits, *args, **kwargs)


@torch.compiler.disable
def _fused(labels: Tensor, operands: LogitsLeftOutByFusedLoss) -> Tensor:
    x, weight, options, words = operands
    return cross_entropy(x, weight, labels.transpose(0, 1), options, words).transpose(0, 1).contiguous()


@torch.compiler.disable
def _refusal(reason: str, model: Any, rows: Tensor) -> Refusal:
    """A line of its own in the report. The output layer has another, for the path that it then takes."""
    group = rules.group_in({})
    shape = rows.shape[:-1].numel(), model.config.hidden_size, getattr(model, "vocab_size", 0) // group.size()
    return Refusal(f"no fused loss: {reason}", _NAME, group, shape, rows)


@torch.compiler.disable
def _why_logits_are_wanted(model: Any, given: dict[str, Any]) -> str | None:
    config, layer = model.config, model.output_layer
    if given.get("labels") is None:
        return "there are no labels, so the model returns its logits"
    if given.get("output_processor") is not None:
        return "an output_processor takes the logits"
    if getattr(config, "mtp_num_layers", None) or getattr(model, "mtp_process", False):
        return "multi-token prediction is on"
    if getattr(config, "use_mup", False) and config.mup_output_mult != 1:
        return "MuP scales the logits"
    if hasattr(model, "_scale_logits") and defining_module(model._scale_logits) != _LANGUAGE:
        return "the model scales its logits"
    observation = sys.modules.get("megatron.core.tensor_observation")
    if config.config_logger_dir or (observation and observation.is_observing_tensor("output_logits")):
        return "the logits are logged"
    if config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl != "native":
        return f"cross_entropy_fusion_impl is {config.cross_entropy_fusion_impl}"
    if defining_module(getattr(model, _LOSS)) != _LANGUAGE or _has_another_cross_entropy(model):
        return "the model has a loss of its own"
    tables = [table for hooks in _HOOKS for table in (getattr(layer, hooks), getattr(torch_module, "_global" + hooks))]
    if any(not isinstance(hook, PaddingMask) for table in tables for hook in table.values()):
        return "the output layer has a forward or backward hook"
    if addons_of(layer) != NO_ADDONS:
        return "the output layer has an adapter or is quantized"
    if type(layer) is not rules.classes()[0] or replaced_by(layer.forward):
        return "the output layer is not Megatron's plain ColumnParallelLinear"
    if layer.bias is not None:
        return "the output layer has a bias"
    if layer.gather_output if given.get("runtime_gather_output") is None else given["runtime_gather_output"]:
        return "the logits are gathered"
    return None


def _has_another_cross_entropy(model: Any) -> bool:
    """In place of the one that the model would call, or of any function that this calls in turn."""
    if model.config.cross_entropy_loss_fusion:
        entropy = getattr(sys.modules[_LANGUAGE], "fused_vocab_parallel_cross_entropy", None)
    else:
        entropy = sys.modules["megatron.core.tensor_parallel"].vocab_parallel_cross_entropy
    entropy = getattr(model, "vocab_parallel_cross_entropy", entropy)  # newer releases choose as they build
    return replaced_by(entropy, sys.modules.get(defining_module(entropy)), known=_SAME_ENTROPY) is not None


def _why_matmul_is_megatrons(layer: Any, x: Tensor, weight: Any, given: dict[str, Any]) -> str | None:
    call = describe(layer)
    if call.layout not in (COLUMN, COLUMN_WHOLE_SEQUENCE) and call.group.size() > 1:
        return "the output layer's caller makes the transfer"
    if (given.get("output_dtype") or getattr(layer, "output_dtype", None)) not in (None, x.dtype):
        return "the logits have a dtype of their own"
    if getattr(layer, "gtp_remat_size", 1) != 1:
        return rules.in_use("gtp_remat_size")
    # Megatron 0.12 looks its function up in every forward. Later releases ask the layer.
    looks_up = rules.TRAINABLE in names_read(type(layer).forward)
    matmul = getattr(sys.modules[rules.LAYERS], rules.TRAINABLE) if looks_up else layer._forward_impl
    deferred = layer.grad_output_buffer if layer.config.defer_embedding_wgrad_compute else None
    options = {"input": x, "weight": weight, "bias": None, "grad_output_buffer": deferred}
    return rules.matmul_refusal(layer, matmul, options)

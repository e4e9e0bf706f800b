"""``--mc2-fused-loss``: a GPTModel's output layer passes its operands on to the loss, in place of the logits."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from mc2.autograd.loss import Head
from mc2.autograd.passes import COLUMN, COLUMN_WHOLE_SEQUENCE, LOCAL, LinearOptions
from mc2.core import state
from mc2.core.call import ParallelContext
from mc2.core.config import current_settings
from mc2.core.modules import with_forward
from mc2.core.origin import defining_module, names_read, replaced_by
from mc2.core.patching import Feature
from mc2.layers.hosts import describe
from mc2.layers.hosts import megatron_rules as rules
from mc2.layers.logits import LogitsLeftOutByFusedLoss
from mc2.layers.run import NO_ADDONS, addons_of
from mc2.layers.vocabulary import PaddingMask, words_of
from mc2.ops.fallback import Refusal, fall_back, fuses

_GPT = "megatron.core.models.gpt.gpt_model"
_MTP = "megatron.core.transformer.multi_token_prediction"
_LLM_GPT = "mindspeed_llm.core.models.gpt.gpt_model"
_LLM_DEEPSEEK = "mindspeed_llm.core.models.deepseek4.deepseek4_model"
# Besides Megatron's own code, these do nothing to the logits that LogitsLeftOutByFusedLoss cannot note down.
_KNOWN_CALLERS = (
    _LLM_GPT,
    _LLM_DEEPSEEK,
    "mindspeed_llm.core.transformer.multi_token_prediction",
    # These three only wrap a forward.
    "mindspeed_llm.training.utils",
    "mindspeed.core.transformer.flash_attention.reset_attention_mask.adaptor",
    "mindspeed.core.transformer.moe.moe_feature.fb_overlap.transformer_block",
)
_LANGUAGE = "megatron.core.models.common.language_module.language_module"
_LOSS = "compute_language_model_loss"
_NAME = "loss"  # in the report
_UNKNOWN_FORWARD = "the model's forward is not that of Megatron's or MindSpeed-LLM's GPTModel, and may read the logits"
_OWN_LOSS = "the model has a loss of its own"
_WHY = "has the output layer pass on its operands"
_SAME_ENTROPY = (
    # They mask by multiplying, which an NPU does faster.
    "mindspeed.core.tensor_parallel.cross_entropy",
    "mindspeed_llm.core.tensor_parallel.cross_entropy",
    # They put a plain wrapper in place of torch.compile.
    "mindspeed.core.megatron_basic.requirements_basic",
    "megatron_adaptor.patches.requirements",
)
_OBSERVED = ("output_logits", "mtp_logits")
# A forward pre-hook still runs, and Megatron's DDP needs its own to.
_HOOKS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
FEATURE = Feature("the fused loss", asked_by=["fused_loss"])


class _OutputLayer(functools.partial[Any]):
    """Stands for the output layer's ``forward`` during one call of the model."""

    last_loss: Any = None  # from compute_language_model_loss, fused or not


def _is_on() -> bool:
    return current_settings().fused_loss and state.enabled


@FEATURE.wraps(f"{_GPT}:GPTModel.forward", _WHY, before="0.13")
@FEATURE.wraps(f"{_GPT}:GPTModel._postprocess", _WHY, since="0.13")
@FEATURE.wraps(f"{_LLM_GPT}:GPTModel.forward", _WHY)
@FEATURE.wraps(f"{_LLM_DEEPSEEK}:DeepSeek4Model.forward", _WHY)
def _call_output_layer(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """``stock`` is the model's method that calls the output layer, and then the loss. MTP does both for each head."""
    if _is_on() and model.post_process and not replaced_by(stock, known=_KNOWN_CALLERS):
        return _with_operands_as_logits(stock, model, *args, **kwargs)
    return stock(model, *args, **kwargs)


@torch.compiler.disable(recursive=False)
def _with_operands_as_logits(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(stock).bind(model, *args, **kwargs).arguments
    reason = _why_logits_are_wanted(model, given)
    with with_forward(
        model.output_layer, ours := _OutputLayer(_output_layer, model, reason, model.output_layer.forward)
    ):
        result = stock(model, *args, **kwargs)
    # MindSpeed-LLM's chunked loss calls neither the output layer nor compute_language_model_loss.
    if reason is None and result is not ours.last_loss:
        torch.compiler.disable(Refusal.record)(_refusal(_OWN_LOSS, model, given["labels"][..., None]))
    return result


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
    return LogitsLeftOutByFusedLoss(x, weight, options, Head(words_of(layer))), None


@FEATURE.wraps(f"{_LANGUAGE}:LanguageModule.{_LOSS}", "computes the loss from those operands")
def _loss(stock: Callable[..., Any], model: Any, labels: Tensor, logits: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(logits, LogitsLeftOutByFusedLoss):
        loss = _fused(labels, logits, *args, **kwargs)
    else:
        loss = stock(model, labels, logits, *args, **kwargs)
    if isinstance(ours := getattr(getattr(model, "output_layer", None), "forward", None), _OutputLayer):
        ours.last_loss = loss
    elif _is_on():
        torch.compiler.disable(Refusal.record)(_refusal(_UNKNOWN_FORWARD, model, logits))
    return loss


@torch.compiler.disable
def _fused(labels: Tensor, logits: LogitsLeftOutByFusedLoss, return_argmax: bool = False) -> Any:
    """As in Megatron, the labels and the loss have the batch first, and the argmax has the sequence first."""
    loss, argmax = logits.cross_entropy(labels.transpose(0, 1), return_argmax)
    loss = loss.transpose(0, 1).contiguous()
    return (loss, argmax) if return_argmax else loss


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
    if getattr(config, "mtp_num_layers", None) and (reason := _why_mtp_wants_logits(model)):
        return reason
    if hasattr(model, "_scale_logits") and defining_module(model._scale_logits) != _LANGUAGE:
        return "the model scales its logits"
    observation = sys.modules.get("megatron.core.tensor_observation")
    if config.config_logger_dir or (observation and any(map(observation.is_observing_tensor, _OBSERVED))):
        return "the logits are logged"
    if config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl != "native":
        return f"cross_entropy_fusion_impl is {config.cross_entropy_fusion_impl}"
    if defining_module(getattr(model, _LOSS)) != _LANGUAGE or _has_another_cross_entropy(model):
        return _OWN_LOSS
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


def _why_mtp_wants_logits(model: Any) -> str | None:
    # Megatron 0.12 computes the heads' losses in the block, 0.16 in the model, and later releases in a function.
    code = getattr(sys.modules[_GPT], "process_mtp_loss", None)
    if hasattr(model, "mtp") and not hasattr(model, "_postprocess"):
        code = model.mtp.forward
    if package := replaced_by(code, known=_KNOWN_CALLERS):
        return f"multi-token prediction is replaced by {package}, which may read the logits"
    if getattr(model.config, "mtp_kl_loss_weight", 0) > 0:
        return "multi-token prediction learns from the main head's logits (mtp_kl_loss_weight)"
    counts_accepted = hasattr(sys.modules[_MTP], "_compute_mtp_acceptance_counts")
    if counts_accepted and "return_argmax" not in inspect.signature(getattr(model, _LOSS)).parameters:
        return "this release's multi-token prediction counts the accepted tokens from the logits"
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

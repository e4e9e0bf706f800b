"""The flags that change a script's model: each model that it builds is filled, adapted and quantized, in that order.

That is before Megatron moves it to the device, and before DDP and the optimizer take their copies.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mc2.core.arguments import flag_of
from mc2.core.config import current_settings
from mc2.core.errors import Mc2RuntimeError, Mc2ValueError
from mc2.core.patching import BEFORE_A_STEP, Feature
from mc2.layers.experts.expert_linears import ExpertLinear
from mc2.layers.model_layers import parallel_linears
from mc2.layers.quantization import quantize
from mc2.lora.injection import adapters_of

from . import hf, loading, lora, saving

FOR_MEGATRON_LM = ("quantize", "lora_load", "lora_checkpoints", "lora_save")  # they act in its loading and saving
_WHY = "fills, adapts and quantizes it"
FEATURE = Feature("preparing the model", asked_by=["lora_rank", "hf_model"])


class _Prepared(NamedTuple):
    """A model as it was filled and adapted."""

    children: set[str]
    modules: weakref.WeakSet[Any]


_prepared: weakref.WeakKeyDictionary[Any, _Prepared] = weakref.WeakKeyDictionary()  # until their first step


def is_asked() -> bool:
    return current_settings().lora_rank is not None or current_settings().hf_model is not None


@FEATURE.wraps("megatron.core.models.gpt.gpt_model:GPTModel.__init__", _WHY, everywhere=True)
@FEATURE.wraps("megatron.core.models.bert.bert_model:BertModel.__init__", _WHY, everywhere=True)
@FEATURE.wraps("megatron.core.models.T5.t5_model:T5Model.__init__", _WHY, everywhere=True)
def _init(build: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Of every subclass too: MindSpeed-LLM's GPTModel skips its base's."""
    is_outermost = "mc2_in_init" not in vars(model)
    vars(model)["mc2_in_init"] = True
    build(model, *args, **kwargs)
    if is_outermost:
        del vars(model)["mc2_in_init"]
    if not is_asked():
        return
    # Pipeline stages build their chunks out of step, so no collective here may leave a tensor-parallel group.
    if model not in _prepared or _rebuilt_layer(model):  # a base class's __init__ may have done it
        _check_script()
        with _without_added_modules(model):
            for _, adapter in adapters_of(model):
                adapter.remove()
            hf.fill(model)
            lora.adapt(model)
            _prepared[model] = _Prepared({*model._modules, *model._parameters}, weakref.WeakSet(model.modules()))
    if is_outermost and (kind := current_settings().quantize):
        quantize(model, kind)
    # Only now, because MindSpeed swaps these functions, and may never call the one that it replaced.
    saving.FEATURE.apply()
    loading.FEATURE.apply()


def _rebuilt_layer(model: Any) -> str | None:
    """The name of a linear that was put in since the model was prepared. A new head of the model's own is not one."""
    children, modules = _prepared[model]
    # mc2 itself gives grouped experts their linears, when it adapts or quantizes them.
    new = (x.name for x in parallel_linears(model) if x.layer not in modules and not isinstance(x.layer, ExpertLinear))
    return next((name for name in new if name.partition(".")[0] in children), None)


@contextmanager
def _without_added_modules(model: Any) -> Iterator[None]:
    """What a subclass adds beside Megatron's modules, such as a value head, is neither filled nor frozen."""
    own = {table: vars(model)[table] for table in ("_modules", "_parameters")}
    if model in _prepared:
        known = _prepared[model].children
        vars(model).update({table: {name: x for name, x in own[table].items() if name in known} for table in own})
    try:
        yield
    finally:
        vars(model).update(own)


def _check_script() -> None:
    if not (flags := [flag_of(name) for name in FOR_MEGATRON_LM if name in current_settings().changed]):
        return
    if "megatron.training" not in sys.modules:
        raise Mc2ValueError(
            f"{flags[0]} needs Megatron-LM's training loop, and this script has its own. "
            "Call mc2.quantize, mc2.lora.load and mc2.lora.save in it, in place of such flags."
        )
    saving.check_arguments()


@FEATURE.hooks(BEFORE_A_STEP, "stops a job whose model the flags did not reach")
def _refuse_an_unprepared_model(*_: Any) -> None:
    if not saving.FEATURE.is_applied:  # no model has been prepared
        if current_settings().hf_model is not None:
            raise Mc2RuntimeError(
                "--mc2-hf-model fills megatron.core's GPTModel, and the script has built none since the flag was "
                "read. Launch it through `mc2 run`, or call mc2.hf.load in place of the flag."
            )
        if current_settings().lora_rank is not None:
            raise Mc2RuntimeError(
                "--mc2-lora-rank adapts megatron.core's GPTModel, BertModel, T5Model, and the script built none "
                "of them. Call mc2.lora.inject on its model in place of the flag."
            )
    for model in list(_prepared):
        name = _rebuilt_layer(model)
        del _prepared[model]
        if name:
            raise Mc2RuntimeError(
                f"the script replaced {name} after it had built the model, so mc2's flags did not reach that "
                "layer. Build it in the model's __init__, or call mc2.lora.inject afterwards in place of the flags."
            )

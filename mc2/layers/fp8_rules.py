"""Which layers ``--mc2-precision fp8`` covers."""

import dataclasses
from collections.abc import Callable
from typing import Any

from mc2.backends import scaled
from mc2.core import state
from mc2.core.config import current_settings
from mc2.core.errors import Mc2ValueError
from mc2.core.patching import Feature

# peft's factors are parallel linears themselves, on Megatron.
_EXEMPT = {"output_layer", "lm_head", "lora_A", "lora_B"}
_WHY = "marks the layers that stay in full precision"
FEATURE = Feature("FP8", asked_by=["precision"])


def is_on() -> bool:
    return current_settings().precision == "fp8" and state.enabled


@FEATURE.wraps("megatron.core.models.common.language_module.language_module:LanguageModule.__call__", _WHY)
@FEATURE.wraps("megatron.core.transformer.transformer_block:TransformerBlock.__call__", _WHY)
def _call_model(call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_on():
        _prepare(model)
        if (weight := next(model.parameters(), None)) is not None:  # a pipeline stage may be empty
            scaled.require_fp8(weight.device)
    return call(model, *args, **kwargs)


def _prepare(model: Any) -> None:
    """Refuse the options that mc2 would ignore, and mark the modules that stay in full precision.

    A layer cannot tell where in a model it lies, and one that was built before ``enable()`` has no name.
    """
    refuse_megatrons_fp8(config := model.config)
    if vars(model).get("mc2_fp8_prepared"):
        return
    _refuse_fp8_options(config)
    first, end = 0, config.num_layers
    if getattr(config, "first_last_layers_bf16", False):
        first, end = config.num_layers_at_start_in_bf16, end - config.num_layers_at_end_in_bf16
    for path, module in model.named_modules():
        *parents, name = path.split(".")
        # A layer for multi-token prediction has a number too, but is not one of the model's first or last.
        number = getattr(module, "layer_number", None) if parents[-1:] == ["layers"] and "mtp" not in parents else None
        if name in _EXEMPT or (number is not None and not first < number <= end):
            for inner in module.modules():
                inner.mc2_exempt = True
    model.mc2_fp8_prepared = True


def casts(module: Any) -> bool:
    return is_on() and "mc2_exempt" not in vars(module) and vars(module).get("mc2_name") not in _EXEMPT


def covers(layer: Any) -> bool:
    if current_settings().precision != "fp8" or layer is None or not casts(layer) or layer.weight is None:
        return False
    refuse_megatrons_fp8(layer.config)
    return True


def refuse_megatrons_fp8(config: Any) -> None:
    """``config`` is a model's, or a job's arguments."""
    if getattr(config, "fp8", None):
        raise Mc2ValueError("--mc2-precision fp8 and Megatron's own --fp8-format both train in FP8. Drop one of them.")


def _refuse_fp8_options(config: Any) -> None:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_mc2s = (field.name, value) == ("fp8_recipe", "tensorwise")
        if field.name.startswith("fp8_") and value != field.default and (value or field.default) and not is_mc2s:
            raise Mc2ValueError(
                f"{field.name} is {value!r}, which only Megatron's own --fp8-format acts on. "
                "--mc2-precision fp8 casts all three matmuls of each linear, with one scale for each tensor. Drop one."
            )

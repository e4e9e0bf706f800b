"""Which layers ``--mc2-precision fp8`` covers."""

from typing import Any

from mc2.core import patch_state
from mc2.core.config import current_settings

# peft's factors are parallel linears themselves, on Megatron.
_EXEMPT = {"output_layer", "lm_head", "lora_A", "lora_B"}


class NothingToHide(str):
    """A reason for leaving a call to its package only because mc2 would be no faster. It does not stop FP8."""


def is_on() -> bool:
    return current_settings().precision == "fp8" and patch_state.undo is not None


def note_exempt_layers(model: Any) -> None:
    """A layer cannot tell where in a model it lies, and one that was built before ``enable()`` has no name."""
    if not vars(model).get("mc2_exempt_noted"):
        model.mc2_exempt_noted = True
        for path, module in model.named_modules():
            if _EXEMPT.intersection(path.split(".")):
                module.mc2_exempt = True


def covers(layer: Any) -> bool:
    if layer is None or not is_on() or layer.weight is None:
        return False
    if vars(layer).get("mc2_exempt") or vars(layer).get("mc2_name") in _EXEMPT:
        return False
    refuse_rival(layer.config)
    return True


def refuse_rival(config: Any) -> None:
    """``config`` is a model's, or a job's arguments."""
    if getattr(config, "fp8", None):
        raise ValueError(
            "mc2: --mc2-precision fp8 and Megatron's own --fp8-format both train in FP8. Drop one of them."
        )

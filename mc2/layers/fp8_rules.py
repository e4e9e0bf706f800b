"""Which layers ``--mc2-precision fp8`` covers."""

from typing import Any

from mc2.core import patch_state
from mc2.core.config import current_settings

# The last is what peft calls an adapter's factors, which on Megatron are parallel linears themselves.
_IN_FULL_PRECISION = ("output_layer", "lm_head", "default")


class NothingToHide(str):
    """A reason for leaving a call to its package only because mc2 would be no faster. It does not stop FP8."""


def is_on() -> bool:
    return current_settings().precision == "fp8" and patch_state.undo is not None


def covers(layer: Any) -> bool:
    if layer is None or not is_on() or layer.weight is None or vars(layer).get("mc2_name") in _IN_FULL_PRECISION:
        return False
    refuse_rival(layer.config)
    return True


def refuse_rival(config: Any) -> None:
    """``config`` is a model's, or a job's arguments."""
    if getattr(config, "fp8", None):
        raise ValueError(
            "mc2: --mc2-precision fp8 and Megatron's own --fp8-format both train in FP8. Drop one of them."
        )

"""``--mc2-precision fp8`` at the model: its errors come before any layer runs, and exempt linears are noted."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch.nn import Module

from mc2.backends import scaled
from mc2.core import patch_state
from mc2.layers import fp8_rules


def apply(stack: ExitStack) -> None:
    patch_state.when_imported(stack, "megatron.core.models.common.language_module.language_module", _enter)


def _enter(stack: ExitStack, module: ModuleType) -> None:
    patch_state.replace(stack, module.LanguageModule, "__call__", _call)


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if fp8_rules.is_on():
        fp8_rules.refuse_rival(model.config)
        if (weight := next(model.parameters(), None)) is not None:  # a pipeline stage may be empty
            scaled.require_fp8(weight.device)
        fp8_rules.note_exempt_layers(model)
    return Module.__call__(model, *args, **kwargs)

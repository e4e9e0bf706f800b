"""``--mc2-precision fp8`` at the model: its errors come before any layer runs, and exempt linears are noted."""

import functools
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from mc2.backends import scaled
from mc2.core import patch_state
from mc2.layers import fp8_rules

_MODELS = {
    "megatron.core.models.common.language_module.language_module": "LanguageModule",
    "megatron.core.transformer.transformer_block": "TransformerBlock",
}


def apply(stack: ExitStack) -> None:
    for module, name in _MODELS.items():
        patch_state.when_imported(stack, module, functools.partial(_enter, name))


def _enter(name: str, stack: ExitStack, module: ModuleType) -> None:
    cls = getattr(module, name)
    own = vars(cls).get("__call__")

    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if fp8_rules.is_on():
            fp8_rules.prepare(model)
            if (weight := next(model.parameters(), None)) is not None:  # a pipeline stage may be empty
                scaled.require_fp8(weight.device)
        return own(model, *args, **kwargs) if own else super(cls, model).__call__(*args, **kwargs)

    patch_state.replace(stack, cls, "__call__", call)

"""mc2's norm, wherever the one that Megatron falls back to without Apex or TransformerEngine refuses the config."""

from types import ModuleType
from typing import Any

import torch
import wrapt

from mc2.core import patch_state
from mc2.layers.norm import Norm

_REFUSED = ("sequence_parallel", "layernorm_zero_centered_gamma", "persist_layer_norm", "memory_efficient_layer_norm")


def apply() -> None:
    if patch_state.first_time("torch_norm"):
        for home in ("megatron.core.transformer.torch_norm", "megatron.core.ops.norm.torch_norm"):
            wrapt.register_post_import_hook(_stand_in, home)


def _stand_in(module: ModuleType) -> None:
    if getattr(vars(module).get("WrappedTorchNorm"), "__module__", None) != module.__name__:
        return  # the older home only forwards to the newer, and an adaptor's replacement needs no help
    build = module.WrappedTorchNorm.__new__

    def build_either(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        if any(getattr(config, option) for option in _REFUSED):
            return Norm(config, *args, **kwargs)
        return build(cls, config, *args, **kwargs)

    module.WrappedTorchNorm.__new__ = staticmethod(build_either)

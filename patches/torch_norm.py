"""Sequence parallelism for the norm that Megatron falls back to without Apex or TransformerEngine.

Megatron refuses the pair only because that norm's parameters lack the tag that has their gradients summed.
"""

import copy
from types import ModuleType
from typing import Any

import torch
import wrapt

from mc2 import patch_state


def apply() -> None:
    if patch_state.first_time("torch_norm"):
        for home in ("megatron.core.transformer.torch_norm", "megatron.core.ops.norm.torch_norm"):
            wrapt.register_post_import_hook(_allow_sequence_parallel, home)


def _allow_sequence_parallel(module: ModuleType) -> None:
    if getattr(vars(module).get("WrappedTorchNorm"), "__module__", None) != module.__name__:
        return  # the older home only forwards to the newer, and an adaptor's replacement needs no help
    build = module.WrappedTorchNorm.__new__

    def build_tagged(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = build(cls, plain, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    module.WrappedTorchNorm.__new__ = staticmethod(build_tagged)

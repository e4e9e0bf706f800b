"""Gradient accumulation fusion where Apex is missing.

Megatron refuses to build a layer with the fusion unless Apex's kernels import, and the calls that mc2 leaves to
Megatron use them. So mc2 supplies their plain-torch equivalent.
"""

import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from mc2.autograd.weight_grad import EXTENSION, accumulate
from mc2.core import patch_state


def apply(stack: ExitStack, layers: ModuleType) -> None:
    if getattr(layers, "_grad_accum_fusion_available", True):
        return
    if EXTENSION not in sys.modules:
        kernels = module_from_spec(ModuleSpec(EXTENSION, None))
        vars(kernels).update(wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate)
        sys.modules[EXTENSION] = kernels
        stack.callback(sys.modules.pop, EXTENSION, None)
    vars(layers).setdefault(EXTENSION, sys.modules[EXTENSION])  # for good: layers built meanwhile go on using it
    patch_state.replace(stack, layers, "_grad_accum_fusion_available", True)

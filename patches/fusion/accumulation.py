"""Gradient accumulation fusion where Apex is missing.

Megatron refuses to build a layer with the fusion unless Apex's kernels import, and the calls that mc2 leaves to
Megatron use them. So mc2 supplies their plain-torch equivalent.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from mc2.autograd.weight_grad import EXTENSION, accumulate
from mc2.core.patching import Feature, Patch, put
from mc2.layers.hosts.megatron_rules import LAYERS


def _kernels(absent: None) -> ModuleType:
    kernels = module_from_spec(ModuleSpec(EXTENSION, None))
    vars(kernels).update(wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate)
    return sys.modules.setdefault(EXTENSION, kernels)  # Megatron's deferred weight gradient imports it by itself


def _lacks_apex(layers: ModuleType) -> bool:
    return not layers._grad_accum_fusion_available


_NAME = "gradient accumulation fusion without Apex"
FEATURE = Feature(_NAME, [Patch(f"{LAYERS}:_grad_accum_fusion_available", put(True), "lets a layer ask for it")])
KERNELS = Feature(_NAME, [Patch(f"{LAYERS}:{EXTENSION}", _kernels, "adds in plain torch", when=_lacks_apex, adds=True)])
"""For good: the layers that were built meanwhile go on using them."""

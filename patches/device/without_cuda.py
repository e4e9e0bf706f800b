"""What Megatron needs on any device that is not CUDA's, once ``torch.cuda`` answers for that device.

Where MindSpeed's adaptor is loaded, this is left to it. Nothing here imports Megatron.
"""

import os
import re
from collections.abc import Callable
from typing import Any

import torch

from mc2.core.origin import caller, is_megatrons
from mc2.core.patching import Feature, Patch

from .. import mindspeed

_FP8_REPAIR = "megatron.training.checkpointing:fix_fp8_params_lose_precision_when_loading_dist_ckpt"
_ROUTERS_GEMM = "megatron.core.transformer.moe.moe_utils:te_general_gemm"
FEATURE = Feature("Megatron without CUDA")


def apply() -> None:
    # Megatron compiles its fused activations, which takes a C++ compiler on CPU and a Triton port on an NPU.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists on it, and only CUDA reads it
    FEATURE.apply()


def _with_cudas_names(stock: Callable[..., Any]) -> Callable[..., Any]:
    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        if isinstance(result, str) and is_megatrons(caller()):
            return re.sub(r"^torch\.(npu\.|cuda\.)?", "torch.cuda.", result)
        return result

    return type_


@FEATURE.wraps("megatron.training.arguments:validate_args", "its defaults need Apex or TransformerEngine")
def _without_cuda_kernels(validate: Callable[..., Any], args: Any, *rest: Any, **options: Any) -> Any:
    from megatron.core.tensor_parallel import layers

    if not mindspeed.is_loaded():  # which has kernels of its own, even if it came after Megatron
        args.masked_softmax_fusion = args.apply_rope_fusion = False
        args.gradient_accumulation_fusion &= layers._grad_accum_fusion_available  # mc2.enable() supplies it
    return validate(args, *rest, **options)


@FEATURE.wraps("megatron.core.optimizer.distrib_optimizer:quantize_param_shard", "0.12 calls it for no parameters")
def _cast_unless_empty(cast: Callable[..., Any], parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
    return cast(parameters, *args, **kwargs) if parameters else None


@FEATURE.wraps("megatron.core.tensor_parallel.random:_set_cuda_rng_state", "it needs CUDA's generators")
def _set_rng_state(stock: Any, new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.cuda.set_rng_state(new_state)  # torch_npu leaves torch.cuda.default_generators empty before its release 26.1


@FEATURE.wraps("torch.cuda.nvtx:range_push", "it raises without CUDA")
@FEATURE.wraps("torch.cuda.nvtx:range_pop", "it raises without CUDA")
@FEATURE.wraps(_FP8_REPAIR, "it imports TransformerEngine before every load", before="0.14")
@FEATURE.wraps("megatron.legacy.fused_kernels:load", "it would run nvcc", before="0.17")
@FEATURE.wraps("megatron.training.kernel_warmup:warmup_training_kernels", "it needs pinned memory", since="0.20")
def _skip(stock: Any, *args: Any, **kwargs: Any) -> None:
    return None


FEATURE.patches += [
    Patch("torch:Tensor.type", _with_cudas_names, "Megatron's optimizers look for torch.cuda.FloatTensor"),
    Patch(_ROUTERS_GEMM, lambda stock: stock, "0.16 reads it even without TransformerEngine", adds=True),
]

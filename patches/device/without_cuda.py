"""What Megatron needs on any device that is not CUDA's, once ``torch.cuda`` answers for that device.

Where MindSpeed's adaptor is loaded, this is left to it. Nothing here imports Megatron.
"""

import os
import re
from collections.abc import Callable
from typing import Any

import torch

from mc2.core.origin import caller, is_megatrons
from mc2.core.patching import Feature, Patch, around, put

from .. import mindspeed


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


def _without_cuda_kernels(validate: Callable[..., Any], args: Any, *rest: Any, **options: Any) -> Any:
    from megatron.core.tensor_parallel import layers

    if not mindspeed.is_loaded():  # which has kernels of its own, even if it came after Megatron
        args.masked_softmax_fusion = args.apply_rope_fusion = False
        args.gradient_accumulation_fusion &= layers._grad_accum_fusion_available  # mc2.enable() supplies it
    return validate(args, *rest, **options)


def _cast_unless_empty(cast: Callable[..., Any], parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
    return cast(parameters, *args, **kwargs) if parameters else None


def _skipped(stock: Any) -> Callable[..., None]:
    return lambda *args, **kwargs: None


FEATURE = Feature(
    "Megatron without CUDA",
    [
        Patch("torch:Tensor.type", _with_cudas_names, "Megatron's optimizers look for torch.cuda.FloatTensor"),
        *(Patch(f"torch.cuda.nvtx:range_{end}", _skipped, "it raises without CUDA") for end in ("push", "pop")),
        Patch(
            "megatron.training.arguments:validate_args",
            around(_without_cuda_kernels),
            "turns off the default kernels that are Apex's or TransformerEngine's",
        ),
        Patch(
            "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
            put(lambda new_state, *args, **kwargs: torch.cuda.set_rng_state(new_state)),
            "it reads torch.cuda.default_generators, which torch_npu leaves empty before its release 26.1",
        ),
        Patch(
            "megatron.core.transformer.moe.moe_utils:te_general_gemm",
            lambda stock: stock,
            "the router of 0.16 reads it even without TransformerEngine",
            adds=True,
        ),
        Patch(
            "megatron.core.optimizer.distrib_optimizer:quantize_param_shard",
            around(_cast_unless_empty),
            "0.12 asks TransformerEngine to cast its FP8 parameters even if there are none",
        ),
        Patch(
            "megatron.training.checkpointing:fix_fp8_params_lose_precision_when_loading_dist_ckpt",
            _skipped,
            "it imports TransformerEngine before every load",
            before="0.14",
        ),
        Patch("megatron.legacy.fused_kernels:load", _skipped, "it would run nvcc", before="0.17"),
        Patch(
            "megatron.training.kernel_warmup:warmup_training_kernels",
            _skipped,
            "nothing is compiled, and it empties a cache of pinned memory that a CPU does not have",
            since="0.20",
        ),
    ],
)

"""What Megatron needs on any device that is not CUDA's, once ``torch.cuda`` answers for that device.

Where MindSpeed's adaptor is loaded, this is left to it. Nothing here imports Megatron.
"""

import functools
import os
import re
import sys
from types import FrameType, ModuleType
from typing import Any

import torch
import wrapt

from mc2.core import patch_state

from . import mindspeed


def apply() -> None:
    if not patch_state.first_time("without_cuda"):
        return
    # Megatron compiles its fused activations, which takes a C++ compiler on CPU and a Triton port on an NPU.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists on it, and only CUDA reads it
    _name_tensor_types_as_cudas()
    wrapt.register_post_import_hook(_drop_cuda_fusions, "megatron.training.arguments")
    wrapt.register_post_import_hook(_patch_rng, "megatron.core.tensor_parallel.random")
    wrapt.register_post_import_hook(_define_missing_gemm, "megatron.core.transformer.moe.moe_utils")
    wrapt.register_post_import_hook(_skip_empty_fp8_cast, "megatron.core.optimizer.distrib_optimizer")
    wrapt.register_post_import_hook(_skip_fp8_repair, "megatron.training.checkpointing")
    wrapt.register_post_import_hook(_skip_kernel_build, "megatron.legacy.fused_kernels")
    wrapt.register_post_import_hook(_skip_kernel_warmup, "megatron.training.kernel_warmup")


def is_megatrons(caller: FrameType) -> bool:
    return caller.f_globals.get("__name__", "").startswith(("megatron", "mindspeed"))


def _name_tensor_types_as_cudas() -> None:
    """Megatron's optimizers sort parameters by names such as torch.cuda.FloatTensor."""
    type_of = torch.Tensor.type

    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type_of(self, *args, **kwargs)
        if isinstance(result, str) and is_megatrons(sys._getframe(1)):
            return re.sub(r"^torch\.(npu\.|cuda\.)?", "torch.cuda.", result)
        return result

    torch.Tensor.type = type_  # type: ignore[method-assign, assignment]


def _drop_cuda_fusions(module: ModuleType) -> None:
    """Megatron's arguments turn these on by default, and their kernels are Apex's or TransformerEngine's."""
    validate = module.validate_args

    @functools.wraps(validate)
    def validate_args(args: Any, *rest: Any, **options: Any) -> Any:
        from megatron.core.tensor_parallel import layers

        if not mindspeed.is_loaded():  # which has kernels of its own, even if it came after Megatron
            args.masked_softmax_fusion = args.apply_rope_fusion = False
            args.gradient_accumulation_fusion &= layers._grad_accum_fusion_available  # mc2.enable() supplies it
        return validate(args, *rest, **options)

    vars(module)["validate_args"] = validate_args


def _patch_rng(module: ModuleType) -> None:
    # Megatron's own indexes torch.cuda.default_generators, which torch_npu leaves empty before its release 26.1.
    vars(module)["_set_cuda_rng_state"] = lambda new_state, *args, **kwargs: torch.cuda.set_rng_state(new_state)


def _define_missing_gemm(module: ModuleType) -> None:
    vars(module).setdefault("te_general_gemm", None)  # Megatron 0.16's router reads it even without TransformerEngine


def _skip_empty_fp8_cast(module: ModuleType) -> None:
    # Megatron 0.12's distributed optimizer asks TransformerEngine to cast its FP8 parameters even if it has none.
    if cast := vars(module).get("quantize_param_shard"):
        vars(module)["quantize_param_shard"] = lambda params, *args, **kwargs: (
            cast(params, *args, **kwargs) if params else None
        )


def _skip_fp8_repair(module: ModuleType) -> None:
    # In Megatron-LM 0.12 this imports TransformerEngine before every load of a checkpoint.
    vars(module)["fix_fp8_params_lose_precision_when_loading_dist_ckpt"] = lambda state_dict: None


def _skip_kernel_build(module: ModuleType) -> None:
    vars(module)["load"] = lambda args: None  # it would run nvcc


def _skip_kernel_warmup(module: ModuleType) -> None:
    # Nothing is compiled here, and it empties a cache of pinned memory that a CPU does not have.
    vars(module)["warmup_training_kernels"] = lambda *args, **kwargs: None

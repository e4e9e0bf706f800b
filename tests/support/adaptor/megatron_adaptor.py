"""Stands in for MegatronAdaptor and TransformerEngineNPU, which MindSpeed imports from 0.17 on, and PyPI lacks.

It does what the real adaptor does that mc2 could notice, in the same order. The layers are NVIDIA's.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

import torch


def _uncompiled(function=None, **options):
    return _uncompiled if function is None else lambda *args, **kwargs: function(*args, **kwargs)


def _view_of_a_copy(tensor, *args, _real=torch.Tensor.view, **kwargs):
    """So what is written through a view of a strided tensor is lost."""
    return _real(tensor.contiguous(), *args, **kwargs)


def _all_reduce(tensor, *args, _real=torch.distributed.all_reduce, **kwargs):
    """HCCL has no float64."""
    if tensor.dtype != torch.float64:
        return _real(tensor, *args, **kwargs)
    if work := _real(narrow := tensor.float(), *args, **kwargs):
        work.wait()
    tensor.copy_(narrow)
    return work


def _as_cudas(real):
    def type_(*args, **kwargs):
        result = real(*args, **kwargs)
        return result.replace("npu", "cuda") if isinstance(result, str) else result

    return type_


def _accumulate(x, grad_output, main_grad):
    main_grad.addmm_(grad_output.t().to(main_grad.dtype), x.to(main_grad.dtype))


assert "megatron.core" not in sys.modules, "Megatron was imported before its adaptor"
importlib.import_module("te_on_cpu")
# Ascend's TE has no such kernel, so mc2 must find the device's. NVIDIA's layers have already imported it.
del sys.modules["transformer_engine.pytorch.module._common"].apply_normalization
torch.compile, torch.Tensor.view, torch.distributed.all_reduce = _uncompiled, _view_of_a_copy, _all_reduce
torch.Tensor.type = _as_cudas(torch.Tensor.type)
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *args: None
_kernels = importlib.util.module_from_spec(ModuleSpec("fused_weight_gradient_mlp_cuda", None))
_kernels.wgrad_gemm_accum_fp32 = _kernels.wgrad_gemm_accum_fp16 = _accumulate
sys.modules[_kernels.__name__] = _kernels
importlib.import_module("megatron.training")
if importlib.util.find_spec("mindspeed"):
    importlib.import_module("mindspeed.megatron_adaptor")

"""The compiled half of NVIDIA's TransformerEngine, in plain torch. Any other kernel raises when it is called.

The real kernels read their tensors through bare pointers, so these refuse what those would misread.
"""

import enum
import zlib
from importlib.metadata import version

import torch

DType = enum.IntEnum(
    "DType",
    {
        **{"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6},
        **{"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat4E2M1": 10},
    },
)
FP8FwdTensors = enum.IntEnum("F", [f"GEMM{i}_{x}" for i in "123" for x in ("INPUT", "WEIGHT", "OUTPUT")], start=0)
FP8BwdTensors = enum.IntEnum("B", [f"GRAD_{x}{i}" for i in "123" for x in ("OUTPUT", "INPUT")], start=0)
_IS_NEW = int(version("transformer_engine").split(".")[1]) >= 20  # seen: 2.12.0 and 2.20.2
NVTE_Fused_Attn_Backend = enum.IntEnum(
    "A",
    {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
    | ({} if _IS_NEW else {"NVTE_F16_max512_seqlen": 0}),
)
_DTYPES = {DType.kFloat32: torch.float32, DType.kFloat16: torch.float16, DType.kBFloat16: torch.bfloat16}


class _Absent(type):
    """Stands for any other enum, class or kernel, which TE names as it is imported."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return zlib.crc32(name.encode())

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"the double has no kernel {cls.__name__}")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, _Absent(name, (), {}))


def get_cudnn_version():
    return 90000


def get_num_cublas_streams():
    return 1


def get_fused_attn_backend(*args, **kwargs):
    """None, so TE runs its unfused attention."""
    return (-1, "") if _IS_NEW else NVTE_Fused_Attn_Backend.NVTE_No_Backend


def _multiply(a, transposes_a, b, transposes_b, out, dtype, bias, is_backward, accumulates):
    """cuBLAS is column-major, so the product is ``b @ a``. In backward, ``bias`` asks for the bias's gradient."""
    assert a.dtype == b.dtype and a.dtype in _DTYPES.values(), (a.dtype, b.dtype)
    rows, a = b.flatten(0, -2).float(), a.flatten(0, -2).float()
    product = (rows.t() if transposes_b else rows) @ (a.t() if transposes_a else a)
    product, bias_grad = product if transposes_b else product.view(*b.shape[:-1], product.shape[-1]), None
    if bias is not None and bias.numel():
        product, bias_grad = (product, rows.sum(0).to(bias.dtype)) if is_backward else (product + bias, None)
    if out is None:
        return product.to(b.dtype if dtype is None else _DTYPES[int(dtype)]), bias_grad
    return (out.add_ if accumulates else out.copy_)(product.view_as(out)), bias_grad


def generic_gemm(a, transposes_a, b, transposes_b, out, quantizer, dtype, bias, _bias_type, gelu, *rest, **options):
    _gelu_input, is_backward, _workspace, _size, accumulates, _splits_accumulator = rest
    assert quantizer is None and not gelu and options.get("comm_overlap") is None
    return *_multiply(a, transposes_a, b, transposes_b, out, dtype, bias, is_backward, accumulates), None, None


def te_general_grouped_gemm(a, transposes_a, b, transposes_b, out, _dtype, splits, biases, _bias_type, *rest):
    is_one_output, _gelu, is_backward, _workspace, _size, accumulates, *_ = rest
    for one_a, one_b, one_out, bias in zip(a, b, out[0].split(splits) if is_one_output else out, biases, strict=True):
        _, bias_grad = _multiply(
            one_a, transposes_a, one_b, transposes_b, one_out, None, bias, is_backward, accumulates
        )
        if bias_grad is not None:
            bias.copy_(bias_grad)
    return biases


def _check_norm(x, gamma, *like_x):
    assert x.dim() == 2 and x.numel() and gamma.shape == x.shape[1:], (x.shape, gamma.shape)
    assert all(tensor.is_contiguous() and tensor.is_cuda for tensor in (x, gamma, *like_x))
    assert all(tensor.shape == x.shape and tensor.dtype == gamma.dtype for tensor in like_x)


def _norm(x, gamma, beta, eps, dtype, is_zero_centered, is_centered):
    _check_norm(x, gamma)
    mean = x.float().mean(-1, keepdim=True) * is_centered
    inverse_deviation = ((x.float() - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    out = (x.float() - mean) * inverse_deviation * (gamma.float() + is_zero_centered) + beta
    return out.to(_DTYPES[int(dtype)]), mean[:, 0], inverse_deviation[:, 0]


def _norm_gradients(grad, x, mean, inverse_deviation, gamma, is_zero_centered, is_centered):
    _check_norm(x, gamma, grad)
    grad, inverse_deviation = grad.float(), inverse_deviation[:, None]
    unit, scaled = (x.float() - mean) * inverse_deviation, grad * (gamma.float() + is_zero_centered)
    along = is_centered * scaled.mean(-1, keepdim=True) + unit * (scaled * unit).mean(-1, keepdim=True)
    grad_x = inverse_deviation * (scaled - along)
    return grad_x.to(x.dtype), (grad * unit).sum(0).to(gamma.dtype), grad.sum(0).to(gamma.dtype)


def layernorm_fwd(x, gamma, beta, eps, _out, _quantizer, dtype, _margin, is_zero_centered):
    return _norm(x, gamma, beta, eps, dtype, is_zero_centered, True)


def rmsnorm_fwd(x, gamma, eps, _out, _quantizer, dtype, _margin, is_zero_centered):
    out, _, inverse_deviation = _norm(x, gamma, 0, eps, dtype, is_zero_centered, False)
    return out, None, inverse_deviation


def layernorm_bwd(grad, x, mean, inverse_deviation, gamma, _margin, is_zero_centered):
    return _norm_gradients(grad, x, mean[:, None], inverse_deviation, gamma, is_zero_centered, True)


def rmsnorm_bwd(grad, x, inverse_deviation, gamma, _margin, is_zero_centered):
    return _norm_gradients(grad, x, 0, inverse_deviation, gamma, is_zero_centered, False)[:2]


def multi_tensor_l2norm(_chunk, _skip, lists, _per_tensor=False):
    return torch.stack([tensor.float().norm() for tensor in lists[0]]).norm()[None], None


def multi_tensor_scale(_chunk, _skip, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * scale)


multi_tensor_scale_tensor = multi_tensor_scale  # with the scale on the device


def multi_tensor_adam(_chunk, _skip, lists, lr, beta1, beta2, eps, step, _mode, _correction, decay):
    for grad, parameter, mean, square in zip(*lists, strict=True):
        mean.lerp_(grad.float(), 1 - beta1)
        square.lerp_(grad.float().square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        parameter.sub_(lr * (update + decay * parameter))

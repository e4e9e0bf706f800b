"""The operators that take eight bits, with the limits of the vendor's documents."""

import torch
import torch.distributed as dist

from ._rules import A2, A3, ASCEND_950, is_on_cpu, require

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_HALVES = (torch.float16, torch.bfloat16)
# Newer schemas take a dtype as a number.
_DTYPE_OF = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}


def as_dtype(given):
    return _DTYPE_OF.get(given, given)


def require_scale(scale, *shapes):
    require(scale is not None and scale.dtype == torch.float32 and scale.shape in shapes, "scale")
    require(scale.is_contiguous() and not is_on_cpu(scale), "scale is strided, or on the CPU")


def _require_matrices(x, w):
    require(x.dim() == w.dim() == 2 and x.shape[1] == w.shape[0] and x.numel() and w.numel(), "two matrices that match")
    for matrix in (x, w):
        stored = matrix if matrix.is_contiguous() else matrix.t()
        require(stored.is_contiguous() and stored.shape[1] <= 65535 and not is_on_cpu(matrix), "strides or size")


class EightBitOperators:
    """A part of the fake, which has ``soc``, ``calls`` and ``kernels``."""

    def npu_dynamic_quant(self, x):
        require(self.soc in (A2, A3) and x.dtype in _HALVES and x.dim() >= 2 and x.numel(), "npu_dynamic_quant")
        self.kernels["dynamic_quant"] += 1
        scale = x.float().abs().amax(-1) / 127
        # Nothing is said of the values of a zero row.
        return (x / scale[..., None]).nan_to_num(77).round().to(torch.int8), scale

    def npu_quant_matmul(self, x, w, scale, *, pertoken_scale=None, output_dtype=None):
        _require_matrices(x, w)
        if x.dtype in FP8:
            require(self.soc == ASCEND_950 and w.dtype in FP8, "FP8 needs an Ascend 950")
        else:
            require(self.soc in (A2, A3) and x.dtype == w.dtype == torch.int8, "int8")
        require_scale(scale, (1,), (w.shape[1],))
        require_scale(pertoken_scale, (1,) if x.dtype in FP8 else (len(x),))
        require(as_dtype(output_dtype) in (*_HALVES, *[torch.float32] * (x.dtype in FP8)), "output_dtype")
        self.kernels["quant_matmul"] += 1
        return (x.float() @ w.float() * scale * pertoken_scale[:, None]).to(as_dtype(output_dtype))

    def _admit_fp8(self, x, w, hcom, world, x1_scale, x2_scale, y_dtype):
        group = self._group(hcom)
        require(self.soc == ASCEND_950 and world == group.size() and world in (2, 4, 8, 16, 32, 64), "SoC, world_size")
        _require_matrices(x, w)
        require(x.dtype in FP8 and w.dtype in FP8 and x.is_contiguous() and 256 <= x.shape[1] < 65535, "x, k")
        require_scale(x1_scale, (1,))
        require_scale(x2_scale, (1,))
        require(as_dtype(y_dtype) in (*_HALVES, torch.float32), "y_dtype")
        return group, w.float() * x1_scale * x2_scale

    def npu_all_gather_quant_mm(
        self, x, w, hcom, world, *, x1_scale=None, x2_scale=None, gather_output=True, y_dtype=None
    ):
        group, matrix = self._admit_fp8(x, w, hcom, world, x1_scale, x2_scale, y_dtype)
        self.calls.append(("fp8 gather", gather_output))
        gathered = self._gathered(x.view(torch.int8), group).view(x.dtype)  # this rank's scale serves every rank's rows
        out = (gathered.float() @ matrix).to(as_dtype(y_dtype))
        return out, gathered if gather_output else x.new_empty(0), x1_scale.new_empty(0)

    def npu_quant_mm_reduce_scatter(self, x, w, hcom, world, *, x1_scale=None, x2_scale=None, y_dtype=None):
        group, matrix = self._admit_fp8(x, w, hcom, world, x1_scale, x2_scale, y_dtype)
        require(len(x) % world == 0, "m")
        self.calls.append(("fp8 scatter", None))
        dist.all_reduce(total := (x.float() @ matrix).to(as_dtype(y_dtype)).float(), group=group)
        return total.chunk(world)[group.rank()].to(as_dtype(y_dtype)), x1_scale.new_empty(0)

"""The other operators that MindSpeed calls, in plain differentiable torch."""

import torch
import torch.nn.functional as F


def npu_rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


def npu_rotary_mul(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def npu_scaled_masked_softmax(x, mask, scale=1.0, fixed_triu_mask=False):
    return (x.float() * scale).masked_fill(mask, -1e4).softmax(-1).to(x.dtype)


def npu_grouped_matmul(x, weight, *, group_list, group_type=0, group_list_type=0, **ignored):
    """``group_type`` 0 splits the rows, and 2 the inner size. ``group_list_type`` 0 lists ends, and 1 counts."""
    counts = torch.as_tensor(group_list)
    counts = (counts if group_list_type else counts.diff(prepend=counts.new_zeros(1))).tolist()
    if group_type == 2:
        return [torch.stack([a @ b for a, b in zip(x[0].split(counts, 1), weight[0].split(counts), strict=True)])]
    weights = weight[0] if weight[0].dim() == 3 else weight
    return [torch.cat([a @ b for a, b in zip(x[0].split(counts), weights, strict=True)])]

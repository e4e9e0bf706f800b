"""``--mc2-check`` for attention: some of its queries must get what the plain formula gives them."""

import collections
from typing import Any

import torch
from torch import Tensor

from mc2.backends.attention import each_sequence, in_one_row
from mc2.core import state
from mc2.core.config import current_settings
from mc2.core.errors import Mc2RuntimeError
from mc2.core.visibility import Band, Visibility

_SAMPLES = 64  # queries of a sequence, so that the check's memory is linear too
checked: collections.Counter[tuple[Any, ...]] = collections.Counter()


def compare_if_due(query: Tensor, key: Tensor, value: Tensor, visible: Visibility, scale: float, out: Tensor) -> None:
    """Each rank decides and compares alone, since attention makes no collective."""
    if torch.compiler.is_compiling() or not (calls := current_settings().check) or query.is_meta:
        return
    # A decoding loop brings every length, so lengths count as alike up to the next power of two.
    lengths = len(query).bit_length(), len(key).bit_length()
    kind = (*lengths, query.shape[1:], query.dtype, visible.band, visible.sequences is None, visible.mask is None)
    if checked[kind] >= calls:
        return
    checked[kind] += 1
    state.slow_calls += 1
    query, key, value, out = (x.detach() for x in (query, key, value, out))
    if visible.sequences:
        query, key, value, out = map(in_one_row, (query, key, value, out))
    parts = list(each_sequence(query, key, value, visible))
    for (q, k, v, band, mask), found in zip(parts, out.split([len(part[0]) for part in parts]), strict=True):
        rows = slice(None, None, max(1, len(q) // _SAMPLES))
        expected, size = (by_formula(q, k, x, band, mask, scale, rows) for x in (v, v.abs()))
        # Kernels round the probabilities, and may multiply fp32 as TF32 or HF32.
        allowed = 16 * max(torch.finfo(out.dtype).eps, torch.finfo(torch.float16).eps) * size.norm(dim=-1)
        if (expected.isfinite().all(-1) & ~((found[rows] - expected).norm(dim=-1) <= allowed)).any():
            raise Mc2RuntimeError(
                f"mc2 check: the fused attention differs from the formula for queries of shape {tuple(q.shape)}, "
                f"{len(k)} keys and {band}. Drop --use-flash-attn, or choose Megatron's local layer spec."
            )


def by_formula(
    query: Tensor, key: Tensor, value: Tensor, band: Band, mask: Tensor | None, scale: float, rows: slice = slice(None)
) -> Tensor:
    """Some queries' results, in fp32."""
    hidden = band.hidden(len(query), len(key), query.device, rows)
    if mask is not None:
        hidden = hidden | mask[..., rows, :]
    q, k, v = (x.float().permute(1, 2, 0, 3) for x in (query[rows], key, value))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    with torch.autocast("cpu" if q.is_cpu else q.device.type, enabled=False):
        weights = (q @ k.mT * scale).masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1).masked_fill(hidden, 0)
        return (weights @ v).permute(2, 0, 1, 3)

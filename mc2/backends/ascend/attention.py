"""``npu_fusion_attention``, for what torch_npu's ``scaled_dot_product_attention`` cannot tell it (docs/ascend.md).

That function passes on only a causal flag for the top left corner, or a dense mask.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from mc2.backends.ascend.limits import HALF_DTYPES, soc_family, vendor
from mc2.core import devices
from mc2.core.visibility import CAUSAL, EVERYTHING, Band

# With dropout the operator makes a bit for each score, so a call gets no more queries than this.
MOST_QUERIES_WITH_DROPOUT = 4096
_MOST_HEAD_SIZE, _MOST_HEAD_SIZE_IN_TORCH = 768, 512
_MOST_SEQUENCES, _MOST_TOKENS = 1024, 10**6
_TRIANGLE_SIZE = 2048
_BOTTOM_RIGHT_CAUSAL, _BAND = 3, 4  # the vendor's sparse modes


def has_kernel(query: Tensor) -> bool:
    return (
        devices.is_npu(query.device)
        and soc_family() is not None
        and query.dtype in (*HALF_DTYPES, torch.float32)
        and query.shape[-1] <= _MOST_HEAD_SIZE
    )


def is_reached_by_torch(query: Tensor) -> bool:
    return has_kernel(query) and query.shape[-1] <= _MOST_HEAD_SIZE_IN_TORCH


def takes(query: Tensor, band: Band, sequences: list[tuple[int, int]], dropout: float) -> bool:
    """Whether one call can run these sequences. The operator allows no query that sees nothing."""
    return (
        has_kernel(query)
        and len(sequences) <= _MOST_SEQUENCES
        and max(map(sum, zip(*sequences, strict=True))) <= _MOST_TOKENS
        and all(queries and keys and (band.after is None or queries <= keys) for queries, keys in sequences)
        and not (dropout and max(queries for queries, _ in sequences) > MOST_QUERIES_WITH_DROPOUT)
    )


def attend_rows(query: Tensor, key: Tensor, value: Tensor, band: Band, scale: float, dropout: float) -> Tensor:
    """Each row of the batch is one sequence."""
    options = _options(query, key, band, scale, dropout)
    flat = (x.flatten(2) for x in (query, key, value))
    return vendor().npu_fusion_attention(*flat, query.shape[2], "SBH", **options)[0].view(query.shape)


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    band: Band,
    sequences: list[tuple[int, int]],
    scale: float,
    dropout: float,
) -> Tensor:
    """The batch has one row."""
    options = _options(query, key, band, scale, dropout)
    ends = (list(itertools.accumulate(lengths)) for lengths in zip(*sequences, strict=True))
    options["actual_seq_qlen"], options["actual_seq_kvlen"] = ends
    flat = (x.squeeze(1) for x in (query, key, value))
    return vendor().npu_fusion_attention(*flat, query.shape[2], "TND", **options)[0].unsqueeze(1)


def _options(query: Tensor, key: Tensor, band: Band, scale: float, dropout: float) -> dict[str, Any]:
    options: dict[str, Any] = {"scale": scale, "keep_prob": 1 - dropout}
    if band == EVERYTHING:
        return options
    options["atten_mask"] = _triangle(query.device)
    if band == CAUSAL:
        return options | {"sparse_mode": _BOTTOM_RIGHT_CAUSAL}
    before, after = (max(len(query), len(key)) if limit is None else limit for limit in band)
    return options | {"sparse_mode": _BAND, "pre_tockens": before, "next_tockens": after}


@functools.cache
def _triangle(device: torch.device) -> Tensor:
    """The vendor's compressed mask, which is the same for every length and band."""
    with torch.inference_mode(False):  # a later backward pass saves it
        return torch.ones(_TRIANGLE_SIZE, _TRIANGLE_SIZE, dtype=torch.bool, device=device).triu(1)

"""Attention by the device's fused kernels, in memory that grows linearly with the length.

Tensors are ``[tokens, batch, heads, head size]``, and the keys and values may have fewer heads than the queries.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from mc2.backends.ascend import attention as ascend
from mc2.core import devices
from mc2.core.visibility import CAUSAL, EVERYTHING, Band, Visibility

BLOCK = 1024  # queries at a time, wherever each needs a row of a mask or of scores

Part = tuple[Tensor, Tensor, Tensor, Band, Tensor | None]
"""Queries, keys and values, with the band and the mask between them."""


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Visibility, scale: float, dropout: float) -> Tensor:
    """It reads no tensor's values and makes no collective. A query that sees nothing gets zeros."""
    if not visible.sequences:
        return _attend_rows(query, key, value, visible.band, visible.mask, scale, dropout)
    length, batch = query.shape[:2]
    query, key, value = map(in_one_row, (query, key, value))
    if visible.mask is None and ascend.takes(query, visible.band, visible.sequences, dropout):
        band = visible.band.within(*map(max, zip(*visible.sequences, strict=True)))
        out = ascend.attend_packed(query, key, value, band, visible.sequences, scale, dropout)
    else:
        out = torch.cat([_attend_rows(*part, scale, dropout) for part in each_sequence(query, key, value, visible)])
    return out.reshape(batch, length, *out.shape[2:]).transpose(0, 1)


def in_one_row(x: Tensor) -> Tensor:
    return x.transpose(0, 1).reshape(-1, 1, *x.shape[2:])


def each_sequence(query: Tensor, key: Tensor, value: Tensor, visible: Visibility) -> Iterator[Part]:
    """Of tensors whose batch has one row."""
    queries, keys = zip(*visible.sequences or [(len(query), len(key))], strict=True)
    row = column = 0
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        mask = None if visible.mask is None else visible.mask[..., row : row + len(q), column : column + len(k)]
        yield q, k, v, visible.band, mask
        row, column = row + len(q), column + len(k)


def _attend_rows(
    query: Tensor, key: Tensor, value: Tensor, band: Band, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """In one call if a kernel needs no mask for it, and otherwise a block of queries at a time."""
    is_cut_for_dropout = dropout > 0 and mask is None and ascend.has_kernel(query)
    size = ascend.MOST_QUERIES_WITH_DROPOUT if is_cut_for_dropout else BLOCK
    if mask is None and len(query) > size and not is_cut_for_dropout:
        (whole,) = _blocks(query, key, value, band, None, len(query))
        if (out := _without_mask(*whole[:4], scale, dropout)) is not None:
            return out
    outs = [_attend_block(*block, scale, dropout) for block in _blocks(query, key, value, band, mask, size)]
    return outs[0] if len(outs) == 1 else torch.cat(outs)


def _blocks(query: Tensor, key: Tensor, value: Tensor, band: Band, mask: Tensor | None, size: int) -> Iterator[Part]:
    """Each block of queries, with only the keys in its band."""
    for number, block in enumerate(query.split(size) if len(query) > size else [query]):
        rows = slice(number * size, number * size + len(block))
        seen, own_band = band.around(rows, len(query), len(key))
        # Even a slice of everything would cost a copy in backward.
        k, v = (key, value) if seen.stop - seen.start == len(key) else (key[seen], value[seen])
        yield block, k, v, own_band, None if mask is None else mask[..., rows, seen]


def _attend_block(
    query: Tensor, key: Tensor, value: Tensor, band: Band, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    if not (query.numel() and key.numel()) or dropout == 1:  # the vendor's kernel refuses these
        return (query + key[:0].sum() + value[:0].sum()) * 0  # zeros, through which backward reaches all three
    if mask is None and (out := _without_mask(query, key, value, band, scale, dropout)) is not None:
        return out
    # The masks or the scores of all blocks together would be a square again, so backward makes each once more.
    return checkpoint(
        _with_mask, query, key, value, band, mask, scale, dropout, use_reentrant=False, preserve_rng_state=dropout > 0
    )


def _without_mask(query: Tensor, key: Tensor, value: Tensor, band: Band, scale: float, dropout: float) -> Tensor | None:
    """None if no fused kernel here takes the call."""
    if band == EVERYTHING or (band == CAUSAL and len(query) == len(key)):
        operands, is_fused = _for_torch(query, key, value, None, band == CAUSAL, dropout)
        if is_fused:
            return _by_torch(operands, None, band == CAUSAL, scale, dropout)
    if query.numel() and ascend.takes(query, band, [(len(query), len(key))], dropout):
        return ascend.attend_rows(query, key, value, band, scale, dropout)
    return None


def _with_mask(
    query: Tensor, key: Tensor, value: Tensor, band: Band, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    hidden = band.hidden(len(query), len(key), query.device)[None, None]
    if mask is not None:
        hidden = hidden | mask
    if hidden.shape[1] > 1:  # the vendor has no mask for each head that the whole batch shares
        hidden = hidden.expand(query.shape[1], -1, -1, -1)
    # Kernels differ on a row that is all hidden, and some give NaN.
    sees_nothing = hidden.all(-1, keepdim=True)
    seen = ~hidden | sees_nothing
    out = _by_torch(_for_torch(query, key, value, seen, False, dropout)[0], seen, False, scale, dropout)
    return out.masked_fill(sees_nothing.permute(2, 0, 1, 3), 0)


def _for_torch(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, is_causal: bool, dropout: float
) -> tuple[list[Tensor], bool]:
    """The operands of ``scaled_dot_product_attention``, and whether it will give them to a fused kernel.

    Otherwise it makes all the scores. That depends on the device, the release, the dtype and the head size: the CPU's
    kernel has no dropout, CUDA's flash kernel no mask and no fp32, and only newer releases take grouped queries in all.
    """
    q, k, v = operands = [x.permute(1, 2, 0, 3) for x in (query, key, value)]
    if devices.is_npu(query.device):
        return operands, ascend.is_reached_by_torch(query)
    if query.is_meta or torch.compiler.is_compiling():  # there is no kernel to ask yet
        return operands, True

    def is_fused(k: Tensor, v: Tensor) -> bool:
        choice = torch._fused_sdp_choice(q, k, v, seen, dropout, is_causal, enable_gqa=q.shape[1] != k.shape[1])
        return choice != SDPBackend.MATH.value

    if is_fused(k, v):
        return operands, True
    # The stand-ins have the shape of repeated keys and values, and take no memory.
    if q.shape[1] != k.shape[1] and is_fused(*(x[:, :1].expand(-1, q.shape[1], -1, -1) for x in (k, v))):
        return [q, *(x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))], True
    return operands, False


def _by_torch(operands: list[Tensor], seen: Tensor | None, is_causal: bool, scale: float, dropout: float) -> Tensor:
    q, k, v = operands
    out = F.scaled_dot_product_attention(
        q, k, v, seen, dropout, is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out.permute(2, 0, 1, 3)

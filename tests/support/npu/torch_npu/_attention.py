"""npu_fusion_attention with the limits of its manual, and the way to it from torch's scaled_dot_product_attention."""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ._rules import is_on_cpu, require

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_UNLIMITED, _FIRST_A2 = 2**31 - 1, 220
_TORCHS = F.scaled_dot_product_attention


class AttentionCall(NamedTuple):
    layout: str  # "math" where torch_npu would make all the scores
    sparse_mode: int
    square_bytes: int  # what the real one needs for each pair of a query and a key: a mask, dropout's bits, or scores


class AttentionOperators:
    """A part of the fake, which has ``soc`` and ``attention_calls``."""

    def scaled_dot_product_attention(
        self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
    ):
        """By op-plugin's release 26.0.0. In 26.1.0, a mask of another shape is expanded to one for each head."""
        is_fused = (
            self.soc >= _FIRST_A2
            and query.dtype in _DTYPES
            and query.dim() == key.dim() == value.dim() == 4
            and query.shape[-1] <= 512
            and (attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.dim() in (2, 4)))
        )
        if not is_fused:
            self.attention_calls.append(AttentionCall("math", 0, 4 * query.shape[:-1].numel() * key.shape[-2]))
            return _TORCHS(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        require(not is_causal or attn_mask is None, "a mask beside is_causal")
        mask = _triangle() if is_causal else None if attn_mask is None else ~attn_mask
        options = {"scale": scale or query.shape[-1] ** -0.5, "keep_prob": 1 - dropout_p, "sparse_mode": 2 * is_causal}
        return self.npu_fusion_attention(query, key, value, query.shape[1], "BNSD", atten_mask=mask, **options)[0]

    def npu_fusion_attention(
        self,
        query,
        key,
        value,
        head_num,
        input_layout,
        pse=None,
        padding_mask=None,
        atten_mask=None,
        scale=1.0,
        keep_prob=1.0,
        pre_tockens=_UNLIMITED,
        next_tockens=_UNLIMITED,
        inner_precise=0,
        prefix=None,
        actual_seq_qlen=None,
        actual_seq_kvlen=None,
        sparse_mode=0,
    ):
        require(self.soc >= _FIRST_A2, "npu_fusion_attention needs an Atlas A2 or later")
        require(query.dtype == key.dtype == value.dtype and query.dtype in _DTYPES, "dtype")
        require(not any(map(is_on_cpu, (query, key, value))), "a tensor is on the CPU")
        require(0 < keep_prob <= 1 and padding_mask is None, "keep_prob, padding_mask")
        assert pse is None and prefix is None and sparse_mode <= 4, "the fake has no bias and no prefix"
        (q, k, v), restore = _as_bnsd(query, key, value, head_num, input_layout)
        require(q.numel() and k.numel() and max(q.shape[2], k.shape[2]) <= 2**20, "S, T")
        require(len(q) == len(k) and k.shape[:3] == v.shape[:3], "B, and the shapes of key and value")
        require(q.shape[1] == head_num <= 256 and head_num % k.shape[1] == 0, "N")
        require(v.shape[3] <= q.shape[3] == k.shape[3] <= 768, "D")
        is_packed = input_layout == "TND"
        require(is_packed == (actual_seq_qlen is not None) == (actual_seq_kvlen is not None), "TND needs the lengths")
        queries, keys = _lengths(actual_seq_qlen, q), _lengths(actual_seq_kvlen, k)
        require(len(queries) == len(keys) <= 1024, "the number of sequences")
        if atten_mask is not None:
            _require_mask(atten_mask, sparse_mode, is_packed, len(q), head_num, max(queries), max(keys))
        outs = []
        for a, b, c in zip(q.split(queries, 2), k.split(keys, 2), v.split(keys, 2), strict=True):
            hidden = _hidden(atten_mask, sparse_mode, pre_tockens, next_tockens, a.shape[2], b.shape[2])
            require(inner_precise == 2 or not hidden.all(-1).any(), "a row that is all hidden")
            b, c = (x.float().repeat_interleave(head_num // k.shape[1], 1) for x in (b, c))
            weights = (a.float() @ b.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
            outs.append(F.dropout(weights, 1 - keep_prob) @ c)
        bits = (keep_prob < 1) * len(q) * head_num * sum(a * b for a, b in zip(queries, keys, strict=True))
        dense = atten_mask.numel() if atten_mask is not None and sparse_mode < 2 else 0
        self.attention_calls.append(AttentionCall(input_layout, sparse_mode, bits // 8 + dense))
        return restore(torch.cat(outs, 2).to(query.dtype)).contiguous(), *[query.new_empty(0)] * 3, 0, 0, 0


@functools.cache
def _triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def _as_bnsd(query, key, value, heads, layout):
    """The three as [batch, heads, tokens, size], and what gives a result their layout."""
    require(layout in ("BSH", "SBH", "BSND", "BNSD", "TND"), "input_layout")
    require(query.dim() == key.dim() == value.dim() == len(layout), "the dimensions of the layout")
    tensors = [query, key, value]
    if layout == "TND":
        return [x.transpose(0, 1)[None] for x in tensors], lambda out: out[0].transpose(0, 1)
    if layout.endswith("H"):
        groups = key.shape[-1] // (query.shape[-1] // heads)
        tensors = [x.unflatten(-1, (count, -1)) for x, count in zip(tensors, (heads, groups, groups), strict=True)]
    names = layout.replace("H", "ND")
    there, back = [names.index(name) for name in "BNSD"], ["BNSD".index(name) for name in names]
    return [x.permute(there) for x in tensors], lambda out: out.permute(back).flatten(len(layout) - 1)


def _lengths(ends, x):
    if ends is None:
        return [x.shape[2]]
    require(isinstance(ends, list | tuple) and len(ends) and ends[-1] == x.shape[2], "running sums, as a list")
    lengths = [end - start for start, end in itertools.pairwise([0, *ends])]
    require(min(lengths) >= 0, "running sums")
    return lengths


def _require_mask(mask, mode, is_packed, batch, heads, queries, keys):
    require(mask.dtype in (torch.bool, torch.uint8), "atten_mask's dtype")
    require(mask is _triangle() or not is_on_cpu(mask), "atten_mask is on the CPU")
    if mode >= 2:
        is_triangle = mask.shape == (2048, 2048) and mask[0, 1:].all() and not mask[-1].any()
        require(is_triangle and mask.diagonal(1).all() and not mask.diagonal().any(), "the compressed mask")
    else:
        leading = [()] if is_packed else [(), (1, 1), (batch, 1), (batch, heads)]
        require(mask.shape in [(*sizes, queries, keys) for sizes in leading], "atten_mask's shape")


def _hidden(mask, mode, before, after, queries, keys):
    """Modes 0 and 2 count from the top left corner, and 3 and 4 from the bottom right."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * (mode >= 3)
    if mask is None:  # the other arguments then have no effect
        return ahead != ahead
    if mode in (2, 3):
        return ahead > 0
    outside = (ahead > after) | (-ahead > before)
    if mode == 4:
        return outside
    mask = mask[..., :queries, :keys].bool()
    require(mode == 1 or not (outside & ~mask).any(), "atten_mask disagrees with pre_tockens and next_tockens")
    return mask

"""Megatron's core attention on fused kernels. Importing this module imports Megatron."""

import contextlib
import copy
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer import dot_product_attention
from torch import Tensor

from mc2.backends.attention import attend
from mc2.core.errors import Mc2ValueError
from mc2.core.log import warn_once
from mc2.core.origin import own_class, replaced_by
from mc2.core.visibility import Band
from mc2.layers.attention_masks import visibility
from mc2.ops import attention_check

MegatronsAttention = own_class(dot_product_attention.DotProductAttention, dot_product_attention.__name__)


class FusedAttention(MegatronsAttention):  # type: ignore[misc,valid-type]
    """Stands where ``DotProductAttention`` stands, with the same checkpoints (docs/training.md)."""

    window: tuple[int, int] | None  # the keys before and after a query's own, as in the config's window_size

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(config, "window_attn_skip_freq"):
            super().__init__(config, *args, **kwargs)
            self.window = self.scale_mask_softmax.window_size
        else:  # Megatron 0.12 refuses a window
            (without_window := copy.copy(config)).window_size = None
            super().__init__(without_window, *args, **kwargs)
            self.config, self.window = config, config.window_size

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,  # Megatron says no_mask after a cache, where several new tokens still need one
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        if reason := refusal(self):
            warn_once(f"attention is Megatron's unfused one, because {reason}.")
            return super().forward(query, key, value, attention_mask, attn_mask_type, attention_bias, packed_seq_params)
        if attention_bias is not None:
            raise Mc2ValueError("neither mc2's attention nor Megatron's takes an attention_bias. Use another spec's.")
        if packed_seq_params is not None:
            _check_packing(packed_seq_params, query)
            query, key, value = (x.unsqueeze(1) for x in (query, key, value))
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, norms and RoPE can give fp32
        visible = visibility(self, query, key, self._band(), attention_mask, packed_seq_params)
        # Layer scaling divides before the matmul and multiplies in the softmax, only to keep 16-bit scores small.
        scale = self.softmax_scale * (self.scale_mask_softmax.scale or 1)
        dropout = self.attention_dropout.p * self.attention_dropout.training
        # Each rank's heads need their own random numbers. With sequence parallelism the whole block has those.
        is_forked = dropout and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if is_forked else contextlib.nullcontext():
            out = attend(query, key, value, visible, scale, dropout)
        if not dropout:
            attention_check.compare_if_due(query, key, value, visible, scale, out)
        out = out.contiguous().flatten(2)
        return out if packed_seq_params is None else out.squeeze(1)

    def _band(self) -> Band:
        before, after = (None if limit < 0 else limit for limit in self.window or (-1, -1))
        if "causal" not in self.attn_mask_type.name:
            return Band(before, after)
        if after:
            raise Mc2ValueError(f"window_size is {self.window}, and a causal layer sees no later key. End it with 0.")
        return Band(before, 0)


def refusal(layer: Any) -> str | None:
    """Why the layer needs Megatron's own code."""
    if getattr(layer, "softmax_offset", None) is not None:
        return f"the fused kernels lack softmax_type = {layer.config.softmax_type}"
    if getattr(layer, "softcap", None) is not None:
        return "the fused kernels lack attn_logit_softcapping"
    return None


def is_megatrons(attention: Any) -> bool:
    """Whether this class is Megatron's unfused one. MindSpeed replaces it, or its code, with kernels of its own."""
    return attention is MegatronsAttention and not replaced_by(attention.__init__, attention.forward)


def fuse_in_spec(layer_spec: Any) -> None:
    submodules = layer_spec.submodules.self_attention.submodules
    if is_megatrons(submodules.core_attention):
        submodules.core_attention = FusedAttention


def fuse_built(layer: Any) -> None:
    layer.__class__, layer.window = FusedAttention, getattr(layer.scale_mask_softmax, "window_size", None)


def _check_packing(packing: Any, query: Tensor) -> None:
    if packing.qkv_format != "thd" or query.dim() != 3:
        raise Mc2ValueError("packed sequences need qkv_format='thd' in packed_seq_params, and a batch of one row.")
    group = getattr(packing, "cp_group", None)
    if (getattr(packing, "local_cp_size", None) or 1) > 1 or (group is not None and group.size() > 1):
        raise Mc2ValueError("mc2's attention has no context parallelism. Use MindSpeed's or TransformerEngine's.")

"""The parts of attention that Megatron's config cannot express on every release and in every implementation."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from mc2.core.errors import Mc2ValueError
from mc2.core.origin import defining_module
from mc2.core.visibility import Band
from mc2.hf.architecture import Architecture

_LOCAL = "megatron.core.transformer.dot_product_attention"


def adapt(gpt: Any, architecture: Architecture) -> Iterator[RemovableHandle]:
    from mc2.layers.attention import FusedAttention

    rope, rotary = architecture.rope, gpt.rotary_pos_emb
    rotary.inv_freq = rope.frequencies.to(rotary.inv_freq.device)
    rotary.seq_len_interpolation_factor = None
    if hasattr(rotary.forward, "cache_clear"):
        rotary.forward.cache_clear()
    for layer in gpt.decoder.layers:
        attention, window = layer.self_attention.core_attention, architecture.windows[layer.layer_number - 1]
        if window and isinstance(attention, FusedAttention):
            attention.window, window = (window - 1, 0), None
        if window or rope.longest or rope.attention_factor != 1:
            hook = _BeforeAttention(window, rope.attention_factor**2, rope.kind, rope.longest)
            yield attention.register_forward_pre_hook(hook, with_kwargs=True)


@dataclasses.dataclass(frozen=True)
class _BeforeAttention:
    window: int | None  # of an attention that is not mc2's
    query_scale: float
    rope_kind: str
    longest: int | None

    def __call__(self, attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        query, key, value, mask, *rest = args
        packed = getattr(kwargs.get("packed_seq_params"), "max_seqlen_kv", None)
        length = packed or len(key) * attention.config.context_parallel_size
        if self.longest and length > self.longest:
            raise Mc2ValueError(
                f"the model's rope_type is {self.rope_kind}, whose frequencies change above {self.longest} "
                f"tokens, and Megatron's do not. Use sequences of at most that length, not {length}."
            )
        if self.window and length > self.window:
            if not _obeys_its_mask(attention):
                raise Mc2ValueError(
                    f"the model has sliding_window = {self.window}, which this attention or its fused softmax would "
                    f"ignore. Use sequences of at most that length, not {length}, or mc2's attention, which the local "
                    "spec has with --use-flash-attn and without MindSpeed."
                )
            hidden = Band(self.window - 1, 0).hidden(len(query), len(key), key.device)[None, None]
            mask = hidden if mask is None else mask | hidden
        return (query if self.query_scale == 1 else query * self.query_scale, key, value, mask, *rest), kwargs


def _obeys_its_mask(attention: Any) -> bool:
    return defining_module(attention.forward) == _LOCAL and not attention.config.masked_softmax_fusion

"""``--use-flash-attn``, which Megatron accepts and its local layer spec ignores. MindSpeed gives it its own meaning."""

import sys
from collections.abc import Callable
from typing import Any

from mc2.core.log import say_once, warn_once
from mc2.core.patching import Feature

from . import mindspeed

FEATURE = Feature("fused attention for --use-flash-attn")
_ATTENTION = "megatron.core.transformer.dot_product_attention:DotProductAttention"


@FEATURE.wraps(f"{_ATTENTION}.__init__", "makes it the fused attention, or says what it costs")
def _init(stock: Callable[..., None], layer: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(layer, *args, **kwargs)
    flags = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if flags is None or mindspeed.is_loaded():
        return
    from mc2.layers import attention

    if isinstance(layer, attention.FusedAttention):
        return
    reason = attention.refusal(layer)
    if not attention.is_megatrons(type(layer)):
        reason = f"another package has changed {type(layer).__name__}"
    if getattr(flags, "use_flash_attn", False):
        if reason:
            warn_once(f"--use-flash-attn leaves the attention as it is, because {reason}.")
        else:
            attention.fuse_built(layer)
    elif not reason and getattr(flags, "seq_length", None):
        say_once(_cost(layer, flags))


def _cost(layer: Any, flags: Any) -> str:
    size = layer.config.params_dtype.itemsize
    size += 4 * (size == 2 and layer.config.attention_softmax_in_fp32)
    scores = flags.micro_batch_size * layer.num_attention_heads_per_partition * flags.seq_length**2
    return (
        f"attention is Megatron's unfused one. At {flags.seq_length:,} tokens, each layer keeps or recomputes at least "
        f"{scores * size / 1e6:,.1f} MB of scores on each rank, and that grows with the square of the length. "
        "Add --use-flash-attn for a fused one, which keeps none and has the same checkpoints."
    )


@FEATURE.wraps("megatron.training.arguments:validate_args", "the fused attention needs no square mask from the data")
def _validate(stock: Callable[..., Any], args: Any, *rest: Any, **options: Any) -> Any:
    is_fused = getattr(args, "use_flash_attn", False) and args.transformer_impl == "local" and not mindspeed.is_loaded()
    if is_fused and not args.reset_attention_mask:  # only the mask tells where documents end
        args.create_attention_mask_in_dataloader = False
    return stock(args, *rest, **options)

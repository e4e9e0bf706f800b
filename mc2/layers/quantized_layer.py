"""What a Megatron layer becomes once its weight is in eight bits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.quantized_function import quantized_linear
from mc2.autograd.sums import sum_gradient
from mc2.core.eight_bit import Quantized
from mc2.layers.model_layers import checkpoint_entry, group_of, splits_sequence


@functools.cache
def quantized_class(base: type) -> type:
    return type(f"Quantized{base.__name__}", (QuantizedLayer, base), {})


class QuantizedLayer(torch.nn.Module):
    """Goes in front of a Megatron layer's class. Megatron's ``forward`` still runs, around our matmul."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    mc2_is_column: bool
    mc2_is_gated: bool

    @property
    def quantized_weight(self) -> Quantized:
        return Quantized(self.weight, self.weight_scale[:, None])

    def forward(self, input_: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if self.mc2_is_column or not splits_sequence(self):
            return super().forward(input_, *args, **kwargs)
        bias, returned_bias = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        return quantized_linear(input_, self.quantized_weight, bias, "row", group_of(self)), returned_bias

    # A property, because Megatron 0.12 assigns its own function to this name in every forward.
    _forward_impl = property(lambda self: self._multiply, lambda self, function: None)

    def _multiply(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        **options: Any,
    ) -> Tensor:
        if weight is not self.weight or options.get("output_dtype") not in (None, input.dtype):
            raise ValueError("mc2: a quantized layer takes no other weight and no output_dtype. Leave it unquantized.")
        x = sum_gradient(input, group_of(self)) if allreduce_dgrad else input
        return quantized_linear(
            x, self.quantized_weight, bias, "column" if sequence_parallel else "local", group_of(self)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """``.to()`` and ``.bfloat16()`` move the values and the scales, and never cast them."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_ours = tensor is self.weight or tensor is self.weight_scale
            return tensor.to(changed.device) if is_ours and changed.dtype != tensor.dtype else changed

        return super()._apply(keeping_dtype, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Under strict=False, a wide layer would take the raw values for its weight. A wrong shape always raises.
        destination[prefix + "weight"] = destination[prefix + "weight"].unsqueeze(-1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = state_dict.get(prefix + "weight")
        if stored is not None and stored.dtype != self.weight.dtype:
            # copy_ would cast it, and every value would be lost without a word.
            raise ValueError(
                f"mc2: {prefix}weight is {stored.dtype} in the checkpoint and {self.weight.dtype} in the model. "
                "Load a full-precision checkpoint before mc2.quantize, and a quantized one after quantizing to the "
                "same kind."
            )
        if (stored is None) == (prefix + "weight_scale" in state_dict):
            raise ValueError(
                f"mc2: the state dict has only one of {prefix}weight and {prefix}weight_scale, and neither means "
                "anything without the other. Save the whole state_dict(): the scales are buffers, not parameters."
            )
        if stored is not None:
            state_dict[prefix + "weight"] = stored.flatten(1)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)  # type: ignore[misc]
        # A sharded load casts silently. With the kind and the format's version in the key, a mismatch is an error.
        tag = f"{prefix}weight.{'fp8' if self.weight.is_floating_point() else 'int8'}_v1"
        for name, dim in (("weight", int(not self.mc2_is_column)), ("weight_scale", 0 if self.mc2_is_column else None)):
            key = tag if name == "weight" else f"{tag}_scale"
            gated = self.mc2_is_gated and name != "weight"  # Megatron's MLP splits the weight's halves itself
            entries[prefix + name] = checkpoint_entry(
                self, getattr(self, name), key, dim, gated, sharded_offsets, entries[prefix + "weight"]
            )
        return entries

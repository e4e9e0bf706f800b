"""The add-on that a layer has once its frozen weight is in eight bits."""

from typing import Any

import torch
from torch import Tensor

from mc2.backends import scaled
from mc2.core.call import GATHER, SCATTER
from mc2.core.eight_bit import Operand, Quantized
from mc2.core.errors import Mc2TypeError, Mc2ValueError
from mc2.layers.addons import AddOn, AddOnTensor
from mc2.layers.model_layers import Linear


class EightBitWeight(AddOn):
    """Backward passes straight through any rounding of the input, and uses the dequantized weight."""

    def __init__(self, linear: Linear) -> None:
        self._layer = linear.layer
        # A sharded load casts silently. With the kind and the format's version in the key, a mismatch is an error.
        key = f"weight.{'fp8' if linear.layer.weight.is_floating_point() else 'int8'}_v1"
        weight_dim, scale_dim = (0, 0) if linear.is_column else (1, None)
        self.tensors = [
            AddOnTensor("weight", weight_dim, key, keeps_dtype=True),  # Megatron's MLP halves this itself
            AddOnTensor("weight_scale", scale_dim, f"{key}_scale", linear.is_gated, keeps_dtype=True),
        ]

    def bypassed(self, x: Tensor, out: Tensor) -> Tensor:
        raise Mc2TypeError(
            f"{type(self._layer).__name__} multiplies by itself, and has read a quantized weight's raw values. "
            "Call mc2.quantize while that layer is trainable, which leaves it alone."
        )

    def stored(self) -> Quantized:
        return Quantized(self._layer.weight, self._layer.weight_scale[:, None])

    def rows(self, x: Tensor, op: str | None, parallel: Any, backward: bool) -> Operand:
        # A gather moves eight bits. A scatter's input is rounded only to match the vendor's int8 operator.
        dtype = self._layer.weight.dtype
        is_rounded = not backward and (op == GATHER or (op == SCATTER and dtype == torch.int8))
        return scaled.quantize_rows(x, dtype) if is_rounded else x

    def weight(self, weight: Tensor, dtype: torch.dtype, op: str | None, backward: bool) -> Operand:
        w = Quantized(weight, self._layer.weight_scale[:, None])
        return w if op in (GATHER, SCATTER) and not backward else w.to(dtype)

    def saving(self, state: dict[str, Any], prefix: str) -> None:
        # Under strict=False, a plain layer would take the raw values for its weight. A wrong shape always raises.
        state[prefix + "weight"] = state[prefix + "weight"].unsqueeze(-1)

    def loading(self, state: dict[str, Any], prefix: str) -> None:
        stored, dtype = state.get(prefix + "weight"), self._layer.weight.dtype
        if stored is not None and stored.dtype != dtype:
            # copy_ would cast it, and every value would be silently lost.
            raise Mc2ValueError(
                f"{prefix}weight is {stored.dtype} in the checkpoint and {dtype} in the model. "
                "Load a full-precision checkpoint before mc2.quantize, and a quantized one after quantizing to the "
                "same kind."
            )
        if (stored is None) == (prefix + "weight_scale" in state):
            raise Mc2ValueError(
                f"the state dict has only one of {prefix}weight and {prefix}weight_scale, and neither means "
                "anything without the other. Save the whole state_dict(): the scales are buffers, not parameters."
            )
        if stored is not None:
            state[prefix + "weight"] = stored.flatten(1)

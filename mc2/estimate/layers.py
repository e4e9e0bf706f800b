"""The parts of a model that are estimated, made of Megatron's real linears and MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.bench.shapes import Model

_VOCABULARY_MULTIPLE = 128  # the default of Megatron's --make-vocab-size-divisible-by


class _NoAttention(torch.autograd.Function):
    """Joins the two linears around attention, and issues no kernel."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, width: int) -> Tensor:
        ctx.shape = qkv.shape
        return qkv.new_empty(*qkv.shape[:-1], width)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad.new_empty(ctx.shape), None


class Parts(Module):
    """One transformer layer's linears, and the output layer. A model whose ``ffn`` is 0 gets no MLP."""

    def __init__(self, model: Model, ranks: int, dtype: torch.dtype) -> None:
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.mlp import MLP, MLPSubmodules

        super().__init__()
        config = TransformerConfig(
            num_layers=1,
            hidden_size=model.hidden,
            num_attention_heads=model.heads,
            ffn_hidden_size=model.ffn or None,
            gated_linear_unit=model.llama_style,
            activation_func=F.silu if model.llama_style else F.gelu,
            add_bias_linear=False,
            tensor_model_parallel_size=ranks,
            sequence_parallel=True,
            params_dtype=dtype,
            perform_initialization=False,
        )
        shared = {"config": config, "init_method": None, "bias": False, "skip_bias_add": True}
        self.self_attention = torch.nn.ModuleDict(
            {
                "linear_qkv": ColumnParallelLinear(model.hidden, model.qkv, **shared),
                "linear_proj": RowParallelLinear(model.attended, model.hidden, input_is_parallel=True, **shared),
            }
        )
        linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        self.mlp = MLP(config, linears) if model.ffn else None
        self.output_layer = ColumnParallelLinear(model.hidden, padded_vocabulary(model, ranks), **shared)
        self._attended = model.attended // ranks

    def layer(self, x: Tensor) -> Tensor:
        qkv, _ = self.self_attention.linear_qkv(x)  # type: ignore[operator]
        x, _ = self.self_attention.linear_proj(_NoAttention.apply(qkv, self._attended))  # type: ignore[operator]
        return x if self.mlp is None else self.mlp(x)[0]

    def logits(self, x: Tensor) -> Tensor:
        return self.output_layer(x)[0]


def padded_vocabulary(model: Model, ranks: int) -> int:
    return model.vocabulary + -model.vocabulary % (_VOCABULARY_MULTIPLE * ranks)

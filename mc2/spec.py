"""A GPT layer spec shaped like TransformerEngine's, that needs neither it nor Apex: ``--spec mc2.spec gpt_layer_spec``.

Importing this module imports Megatron.
"""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from mc2.autograd.linear import Recomputation
from mc2.core.errors import Mc2ValueError
from mc2.layers.attention import FusedAttention, fuse_in_spec
from mc2.layers.norm import Normalization, norm_parameters
from mc2.layers.run import recomputed_by
from mc2.patches.device import without_apex

__all__ = ["FusedAttention", "LayerNormColumnParallelLinear", "get_gpt_layer_spec", "gpt_layer_spec"]

_CHOOSE_ANOTHER_SPEC = (
    "num_moe_experts",
    "qk_layernorm",
    "qk_l2_norm",
    "multi_latent_attention",
    "experimental_attention_variant",
    "heterogeneous_block_specs",
)


class LayerNormColumnParallelLinear(ColumnParallelLinear):
    """Stands where ``TELayerNormColumnParallelLinear`` stands, with its parameter names.

    It normalises this rank's shard and passes it to Megatron's column layer. While mc2 is enabled that is fused, and
    the normalised activation is made again in backward instead of being kept.
    """

    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        if getattr(config, "recompute_norm", False):
            # It would free the output of the spec's IdentityOp, which is the residual.
            raise Mc2ValueError(
                "MindSpeed's --recompute-norm cannot be used with mc2's layer spec, which makes the normalised "
                "activation again by itself. Drop --recompute-norm, or drop --spec."
            )
        super().__init__(input_size, output_size, config=config, **options)
        self._normalization = Normalization(config.layernorm_epsilon, config.layernorm_zero_centered_gamma)
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(config, input_size, self.sequence_parallel)

    def normalize(self, x: Tensor) -> Tensor:
        return self._normalization(x, self.layer_norm_weight, self.layer_norm_bias)

    def forward(self, input_: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        normalized = self.normalize(input_)
        # What a subclass's own normalize() makes cannot be made again from here.
        is_ours = getattr(self.normalize, "__func__", None) is LayerNormColumnParallelLinear.normalize
        if not (is_ours and torch.is_grad_enabled()) or torch.compiler.is_compiling():
            return super().forward(normalized, *args, **kwargs)
        with recomputed_by(
            Recomputation(self._normalization, (input_, self.layer_norm_weight, self.layer_norm_bias)), normalized
        ):
            return super().forward(normalized, *args, **kwargs)


def get_gpt_layer_spec(
    num_experts: int | None = None, qk_layernorm: bool = False, normalization: str | None = None
) -> Any:
    """Megatron's local spec with fused attention, and the norms moved into QKV and FC1.

    An MoE keeps its own norm, as in TE's spec.
    """
    spec = get_gpt_layer_local_spec(num_experts=num_experts, qk_layernorm=qk_layernorm, normalization=normalization)
    fuse_in_spec(spec)
    layer = spec.submodules
    layer.input_layernorm = IdentityOp
    layer.self_attention.submodules.linear_qkv = LayerNormColumnParallelLinear
    if num_experts is None:
        layer.pre_mlp_layernorm = IdentityOp
        # Newer releases describe the MLP with functools.partial.
        mlp = layer.mlp.keywords["submodules"] if hasattr(layer.mlp, "keywords") else layer.mlp.submodules
        mlp.linear_fc1 = LayerNormColumnParallelLinear
    return spec


class _FixedQKV(LayerNormColumnParallelLinear):
    """``--spec`` overrides the flags that choose a spec, so without this check another model would train, silently."""

    def __init__(self, *sizes: int, config: Any, **options: Any) -> None:
        if ignored := [option for option in _CHOOSE_ANOTHER_SPEC if getattr(config, option, None)]:
            raise Mc2ValueError(
                f"gpt_layer_spec is a plain dense layer, and would ignore {', '.join(ignored)}. "
                "Drop --spec, or name a spec of your own, such as one made by mc2.spec.get_gpt_layer_spec."
            )
        super().__init__(*sizes, config=config, **options)


without_apex.NORM.apply()  # for the model's final norm, which no layer spec can choose
gpt_layer_spec = get_gpt_layer_spec()
gpt_layer_spec.submodules.self_attention.submodules.linear_qkv = _FixedQKV

"""Layers and models of mc2's spec."""

import torch

from tests.support import models
from tests.support.pool import device

RENAMED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def norm_layer(case, **config):
    from mc2.spec import LayerNormColumnParallelLinear

    (n, k), settings = case.weight.shape, models.config(case.dtype, **config)
    # The arguments with which Megatron's attention builds TransformerEngine's layer.
    layer = LayerNormColumnParallelLinear(
        k,
        n * case.group.size(),
        config=settings,
        init_method=settings.init_method,
        gather_output=False,
        bias=True,
        skip_bias_add=False,
        is_expert=False,
        tp_comm_buffer_name="qkv",
    )
    layer.weight, layer.bias = case.weight, case.bias
    return layer.to(device())


def both_specs(family, **options):
    """Megatron's local model and ours, with the same parameters."""
    from mc2.spec import get_gpt_layer_spec

    local = models.build(family, **options)
    with torch.no_grad():
        for name, parameter in local.named_parameters():
            if "layernorm.weight" in name:
                parameter.add_(torch.linspace(-0.3, 0.3, len(parameter)).to(parameter))
    spec = get_gpt_layer_spec(local.config.num_moe_experts, normalization=local.config.normalization)
    ours = models.build(family, seed=1, spec=spec, **options)
    ours.load_state_dict(renamed(local.state_dict(), family))
    return local, ours


def renamed(tensors, family):
    for old, new in list(RENAMED.items())[: 1 if family == "moe" else 2]:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors

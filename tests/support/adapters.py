"""Models whose base and adapters are the same in every parallel layout."""

import torch

import mc2
from mc2.layers.model_layers import parallel_linears, shard_of
from mc2.lora.adapter import split_dims, whole_shapes
from mc2.lora.injection import adapters_of
from tests.support import models
from tests.support.layers import layer_of
from tests.support.unsharded import integers

RANK = 3


@torch.no_grad()
def fill(linear, tensors):
    for name, dim in split_dims(linear.is_column).items():
        getattr(linear.layer, name).copy_(shard_of(tensors[name], dim, linear))


def seeded(name, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode()))) / 10


@torch.no_grad()
def same_base_everywhere(model):
    """Weights that depend on a layer's name alone, and not on the parallel layout."""
    for linear in parallel_linears(model):
        if linear.layer.weight is not None:
            whole = seeded(linear.name, (linear.layer.output_size, linear.layer.input_size))
            linear.layer.weight.copy_(shard_of(whole, 0 if linear.is_column else 1, linear))
    for name, parameter in model.named_parameters():
        if name.endswith(("router.weight", "position_embeddings.weight")):
            parameter.copy_(seeded(name.rpartition("mlp")[2], parameter.shape))
    return model


def adapted(family="gpt", targets=None, dropout=0.0, **options):
    """A model with non-zero factors."""
    return adapt(same_base_everywhere(models.build(family, **options)), dropout=dropout, targets=targets)


def adapt(model, **options):
    mc2.lora.inject(model, rank=RANK, alpha=2 * RANK, **options)
    for linear, _ in adapters_of(model):
        fill(linear, {name: seeded(linear.name + name, shape) for name, shape in whole_shapes(linear, RANK).items()})
    return model


def adapted_layer(case, **options):
    """The layer, and its whole factors in float64."""
    layer = mc2.lora.inject(layer_of(case, **options), rank=RANK, alpha=2 * RANK, targets="*")
    (linear,) = parallel_linears(layer)
    factors = {name: integers(*shape, seed=9).requires_grad_() for name, shape in whole_shapes(linear, RANK).items()}
    fill(linear, factors)
    return linear, factors


def snapshot(model):
    return {name: (parameter.detach().clone(), parameter.requires_grad) for name, parameter in model.named_parameters()}


def assert_same_parameters(model, expected):
    torch.testing.assert_close(snapshot(model), expected, rtol=0, atol=0)

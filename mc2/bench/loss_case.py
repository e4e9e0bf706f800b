"""The benchmark's case for the output layer with its loss."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import mc2
from mc2.bench import gpt
from mc2.bench.cases import MC2, STOCK
from mc2.bench.shapes import Model, Shape
from mc2.bench.timing import Contender

_TOKENS, _HIDDEN, _VOCABULARY = 8192, 512, 32768


def plan(
    shapes: list[Shape] | None, model: Model | None, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, str, Callable[[], list[Contender]]]]:
    world = gpt.tensor_parallel_group().size()
    if model is None:
        default = Shape(_TOKENS // world * world, _HIDDEN, _VOCABULARY // world)
    else:
        default = Shape(model.length * model.batch, model.hidden, model.vocabulary // world)
    for shape in shapes or [default]:
        for state, frozen in (("trainable", False), ("frozen", True)):
            yield f"output layer and loss, {state}", str(shape), partial(_contenders, shape, frozen, dtype, device)


def _contenders(shape: Shape, frozen: bool, dtype: torch.dtype, device: torch.device) -> list[Contender]:
    """Forward and backward. ``shape`` is the tokens, the hidden size and one rank's part of the vocabulary."""
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    group = gpt.tensor_parallel_group()
    layer = gpt.build_linear("column", shape.k, shape.n, dtype, device).requires_grad_(not frozen)
    x = torch.randn(shape.rows // group.size(), 1, shape.k).to(device, dtype).requires_grad_()
    same_on_every_rank = torch.Generator().manual_seed(0)
    labels = torch.randint(shape.n * group.size(), (shape.rows, 1), generator=same_on_every_rank).to(device)

    def backward(losses: Tensor) -> None:
        torch.autograd.grad(losses.mean(), [x] if frozen else [x, layer.weight])

    return [
        Contender(STOCK, lambda: backward(vocab_parallel_cross_entropy(layer(x)[0], labels)), is_stock=True),
        Contender(MC2, lambda: backward(mc2.linear_cross_entropy(x, layer.weight, labels, group=group))),
    ]

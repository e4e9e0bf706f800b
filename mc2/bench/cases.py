"""The benchmark's cases. Each is a list of contenders that compute the same thing, or one part of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

import mc2
from mc2 import gpt
from mc2.backends import direct, pipelined, reference
from mc2.bench.shapes import Model, Shape
from mc2.bench.timing import Contender
from mc2.call import GATHER, SCATTER, Call

GEMM, TRANSFER, STOCK, SERIAL, CHUNKED, MC2 = "GEMM alone", "transfer alone", "stock", "serial", "chunked", "mc2"

LORA_RANK = 16

_UNTUNED = {"tune": None, "chunks": None}
_SETTINGS: list[tuple[str, dict[str, Any]]] = [
    (SERIAL, {**_UNTUNED, "backend": "reference"}),
    (SERIAL, {**_UNTUNED, "backend": "pipelined", "schedule": "serial"}),
    (CHUNKED, {**_UNTUNED, "backend": "pipelined", "schedule": "collective", "chunks": 4}),
    (MC2, {}),
]


@contextmanager
def fused(**settings: Any) -> Iterator[None]:
    with mc2.turbo_config.override(**settings):
        mc2.enable()
        try:
            yield
        finally:
            mc2.disable()


class Cases:
    def __init__(self, group: ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
        self._group, self._world, self._device, self._dtype = group, group.size(), device, dtype

    def operation(self, kind: str, shape: Shape) -> list[Contender]:
        from megatron.core import tensor_parallel as stock

        x, w = self._input(kind, shape), self._random(shape.n, shape.k).t()
        whole = self._random(shape.rows, shape.k)
        if kind == "column":
            ours, theirs = mc2.all_gather_matmul, lambda: stock.gather_from_sequence_parallel_region(x) @ w
        else:
            ours, theirs = mc2.matmul_reduce_scatter, lambda: stock.reduce_scatter_to_sequence_parallel_region(x @ w)
        return [
            Contender(GEMM, lambda: whole @ w),
            *self._transfers([(GATHER, shape.k) if kind == "column" else (SCATTER, shape.n)], shape.rows),
            *_against_stock(lambda: ours(x, w, self._group), theirs),
        ]

    def layer(self, kind: str, shape: Shape, frozen: bool) -> list[Contender]:
        """Forward and backward of Megatron's own layer."""
        layer = self._layer(kind, shape).requires_grad_(not frozen)
        whole, whole_grad = self._random(shape.rows, shape.k).requires_grad_(), self._random(shape.rows, shape.n)
        width = shape.k if kind == "column" else shape.n
        regathers = kind == "column" and not frozen
        run = self._forward_and_backward(layer, kind, shape)
        return [
            Contender(GEMM, lambda: _backward(F.linear(whole, layer.weight), whole_grad, whole, layer)),
            *self._transfers([(GATHER, width)] * (1 + regathers) + [(SCATTER, width)], shape.rows),
            *_against_stock(run, run),
        ]

    def lora(self, kind: str, shape: Shape) -> list[Contender]:
        """Forward and backward of a frozen layer with an adapter. Stock is the same adapter over Megatron's layer."""
        bare = self._forward_and_backward(self._layer(kind, shape).requires_grad_(False), kind, shape)
        layer = mc2.lora.inject(self._layer(kind, shape), LORA_RANK, targets="*")
        run = self._forward_and_backward(layer, kind, shape)
        return [Contender(STOCK, run), Contender(f"{MC2}, no adapter", bare, fused), Contender(MC2, run, fused)]

    def step(self, model: Model, frozen: bool) -> list[Contender]:
        """Forward, backward and an SGD update of a two-layer GPT."""
        llama = {
            "gated_linear_unit": True,
            "activation_func": F.silu,
            "normalization": "RMSNorm",
            "add_bias_linear": False,
        }
        options = {
            "ffn_hidden_size": model.ffn,
            "num_query_groups": model.query_groups,
            **(llama if model.llama_style else {}),
        }
        config = gpt.transformer_config(model.hidden, model.heads, 2, self._dtype, **options)
        network = gpt.build_gpt(config, model.vocabulary, model.length, self._device)
        if frozen:
            gpt.freeze_linears(network)
        tokens = torch.randint(model.vocabulary, (model.batch, model.length + 1)).to(self._device)
        optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr=1e-4)

        def run() -> None:
            gpt.loss_and_backward(network, tokens, self._group)
            optimizer.step()
            optimizer.zero_grad()

        return _against_stock(run, run)

    def _layer(self, kind: str, shape: Shape) -> Any:
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

        options = {
            "config": gpt.transformer_config(self._world, self._world, 1, self._dtype),
            "init_method": partial(torch.nn.init.normal_, std=0.02),
            "bias": False,
            "skip_bias_add": False,
        }
        if kind == "column":
            return ColumnParallelLinear(shape.k, shape.n * self._world, **options).to(self._device, self._dtype)
        layer = RowParallelLinear(shape.k * self._world, shape.n, input_is_parallel=True, **options)
        return layer.to(self._device, self._dtype)

    def _forward_and_backward(self, layer: Any, kind: str, shape: Shape) -> Callable[[], None]:
        x = self._input(kind, shape).unsqueeze(1).requires_grad_()
        grad = self._random(shape.rows // (1 if kind == "column" else self._world), 1, shape.n)
        return lambda: _backward(layer(x)[0], grad, x, layer)

    def _transfers(self, transfers: list[tuple[str, int]], rows: int) -> list[Contender]:
        """The bare transfers, by the plain collectives and by direct exchange."""
        shards = (rows // self._world,) * self._world
        calls = [Call(op, shards, width, width, self._dtype, self._device, self._group) for op, width in transfers]
        whole = self._random(rows, calls[0].k)
        shard = whole[: shards[0]]

        def by_collectives() -> None:
            for call in calls:
                reference.all_gather(call, shard) if call.op == GATHER else reference.reduce_scatter(call, whole)

        def directly() -> None:
            for call in calls:
                direct.WholeGather(call, shard).wait() if call.op == GATHER else direct.reduce_scatter(call, whole)

        ways = (by_collectives, directly) if pipelined.can_send_directly(calls[0]) else (by_collectives,)
        return [Contender(TRANSFER, way) for way in ways]

    def _input(self, kind: str, shape: Shape) -> Tensor:
        return self._random(shape.rows // (self._world if kind == "column" else 1), shape.k)

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size).to(self._device, self._dtype)


def _against_stock(ours: Callable[[], object], stock: Callable[[], object]) -> list[Contender]:
    return [Contender(STOCK, stock), *(Contender(name, ours, partial(fused, **given)) for name, given in _SETTINGS)]


def _backward(out: Tensor, grad: Tensor, x: Tensor, layer: torch.nn.Module) -> None:
    torch.autograd.grad(out, [x, *(p for p in layer.parameters() if p.requires_grad)], grad)

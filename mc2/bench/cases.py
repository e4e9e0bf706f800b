"""The benchmark's cases. Each is a list of variants that compute the same thing, or one part of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

import mc2
from mc2.backends import exchange, pipelined, schedules
from mc2.bench import gpt
from mc2.bench.shapes import Model, Shape
from mc2.bench.timing import STOCK, Variant
from mc2.core.call import GATHER, SCATTER, SharedCall
from mc2.core.errors import reason_of

GEMM, TRANSFER, SERIAL, CHUNKED, DIRECT, MC2 = "GEMM alone", "transfer alone", "serial", "chunked", "direct", "mc2"
LORA_RANK, LOCAL_EXPERTS = 16, 4
PAIR = "column + row"

_MOE_BATCH = 8
_OPERATION = {"column": mc2.all_gather_matmul, "row": mc2.matmul_reduce_scatter}
_LLAMA = {"gated_linear_unit": True, "activation_func": F.silu, "normalization": "RMSNorm", "add_bias_linear": False}
_UNTUNED = {"tune": None, "chunks": None}
_SETTINGS: list[tuple[str, dict[str, Any]]] = [
    (SERIAL, {**_UNTUNED, "backend": "reference"}),
    (SERIAL, {**_UNTUNED, "backend": "pipelined", "schedule": "serial"}),
    (CHUNKED, {**_UNTUNED, "backend": "pipelined", "schedule": "chunked", "chunks": 4}),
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


class _Pair(torch.nn.Sequential):
    def forward(self, x: Tensor) -> Any:
        return self[1](self[0](x)[0])


class Cases:
    def __init__(self, group: ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
        self._group, self._world, self._device, self._dtype = group, group.size(), device, dtype

    def use_new_group(self, timeout_seconds: int) -> None:
        self._group = gpt.restart_megatron(timeout_seconds)

    def why_not_quantized(self, kind: str) -> str | None:
        try:
            mc2.quantize(self._layer("column", Shape(1, 1, 1)).requires_grad_(False), kind)
        except ValueError as error:
            return reason_of(error)
        return None

    def operation(self, kind: str, shape: Shape) -> list[Variant]:
        from megatron.core import tensor_parallel as stock

        x, w = self._input(kind, shape), self._random(shape.n, shape.k).t()
        whole = self._random(shape.rows, shape.k)

        def theirs() -> Tensor:
            if kind == "column":
                return stock.gather_from_sequence_parallel_region(x) @ w
            return stock.reduce_scatter_to_sequence_parallel_region(x @ w)

        def serially(way: Callable[[Tensor], Tensor]) -> Tensor:
            return way(x) @ w if kind == "column" else way(x @ w)

        op, width = (GATHER, shape.k) if kind == "column" else (SCATTER, shape.n)
        ours = partial(_OPERATION[kind], x, w, self._group)
        return [
            Variant(GEMM, lambda: whole @ w),
            *self._transfers([(op, width)], shape.rows),
            *_against_stock(ours, theirs),
            Variant(DIRECT, ours, partial(fused, **_UNTUNED, backend="pipelined", schedule="direct")),
            *(Variant(SERIAL, partial(serially, way)) for way in self._ways(op, shape.rows, width)),
        ]

    def all_reduce(self, shape: Shape) -> list[Variant]:
        from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region

        x, w = self._input("row", shape), self._random(shape.n, shape.k).t()
        product = x @ w
        ways: list[Callable[[Tensor], object]] = [partial(dist.all_reduce, group=self._group)]
        for scatter, gather in zip(*(self._ways(op, shape.rows, shape.n) for op in (SCATTER, GATHER)), strict=True):
            ways.append(partial(lambda scatter, gather, whole: gather(scatter(whole)), scatter, gather))
        ours = partial(mc2.matmul_all_reduce, x, w, self._group)
        return [
            Variant(GEMM, lambda: x @ w),
            *(Variant(TRANSFER, partial(way, product.zero_())) for way in ways),
            *(Variant(SERIAL, partial(lambda way: way(x @ w), way)) for way in ways),
            # Under no_grad it counts as inference, which the vendor's operator requires.
            *_against_stock(torch.no_grad()(ours), lambda: reduce_from_tensor_model_parallel_region(x @ w)),
        ]

    def uneven(self, kind: str, shape: Shape) -> list[Variant]:
        """Every other rank has three times the rows of its neighbour. Stock needs them padded to the longest."""
        unit = max(1, shape.rows // (2 * self._world))
        sizes = [unit * (1 if rank % 2 else 3) for rank in range(self._world)]
        padded = {c.name: c for c in self.operation(kind, shape._replace(rows=3 * unit * self._world))}
        x = self._random(sizes[self._group.rank()] if kind == "column" else sum(sizes), shape.k)
        ours = partial(_OPERATION[kind], x, self._random(shape.n, shape.k).t(), self._group, sizes=sizes)
        return [padded[STOCK], padded[MC2]._replace(name=f"{MC2}, padded"), Variant(MC2, ours, fused)]

    def quantized(self, shape: Shape, kind: str) -> list[Variant]:
        """The forward of a frozen column layer. Stock is the layer in full precision."""
        full, quantized = (self._layer("column", shape).requires_grad_(False) for _ in range(2))
        x = self._input("column", shape).unsqueeze(1)
        transfers = Cases(self._group, self._device, torch.bfloat16)._transfers([(GATHER, shape.k)], shape.rows)
        return [
            *(transfer._replace(name=f"16-bit {TRANSFER}") for transfer in transfers),
            Variant(STOCK, partial(full, x)),
            Variant(MC2, partial(mc2.quantize(quantized, kind), x), fused),
        ]

    def in_fp8(self, shape: Shape) -> list[Variant]:
        """Forward and backward of a trainable pair. Stock is in full precision."""
        run = self._forward_and_backward(self._layer(PAIR, shape), PAIR, shape)
        return [
            Variant(STOCK, run),
            Variant(f"{MC2}, full precision", run, fused),
            Variant(MC2, run, partial(fused, precision="fp8")),
        ]

    def layer(self, kind: str, shape: Shape, frozen: bool) -> list[Variant]:
        """Forward and backward of Megatron's own layer."""
        layer = self._layer(kind, shape).requires_grad_(not frozen)
        whole, whole_grad = self._random(shape.rows, shape.k).requires_grad_(), self._random(shape.rows, shape.n)
        width = shape.k if kind == "column" else shape.n
        regathers = kind == "column" and not frozen
        run = self._forward_and_backward(layer, kind, shape)
        return [
            Variant(GEMM, lambda: _backward(F.linear(whole, layer.weight), whole_grad, whole, layer)),
            *self._transfers([(GATHER, width)] * (1 + regathers) + [(SCATTER, width)], shape.rows),
            *_against_stock(run, run),
        ]

    def lora(self, kind: str, shape: Shape) -> list[Variant]:
        """Forward and backward of a frozen layer, or pair, with adapters. Stock has them over Megatron's layers."""
        plain = self._forward_and_backward(self._layer(kind, shape).requires_grad_(False), kind, shape)
        layer = mc2.lora.inject(self._layer(kind, shape), LORA_RANK, targets="*")
        run = self._forward_and_backward(layer, kind, shape)
        return [Variant(STOCK, run), Variant(f"{MC2}, no adapter", plain, fused), Variant(MC2, run, fused)]

    def step(self, model: Model, frozen: bool) -> list[Variant]:
        """Forward, backward and an SGD update of a two-layer GPT."""
        options = {"ffn_hidden_size": model.ffn, "num_query_groups": model.query_groups, "kv_channels": model.head_size}
        style = _LLAMA if model.llama_style else {}
        config = gpt.transformer_config(model.hidden, model.heads, 2, self._dtype, **options, **style)
        network = gpt.build_gpt(config, model.vocabulary, model.length, self._device)
        if frozen:
            gpt.freeze_linears(network)
        tokens = torch.randint(model.vocabulary, (model.batch, model.length + 1)).to(self._device)
        run = gpt.training_step(network, tokens, self._group)
        return _against_stock(run, run)

    def loss(self, shape: Shape, frozen: bool) -> list[Variant]:
        """Forward and backward. ``shape`` is the tokens, the hidden size and one rank's part of the vocabulary."""
        from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

        layer = self._layer("column", shape).requires_grad_(not frozen)
        x = self._input("column", shape).unsqueeze(1).requires_grad_()
        same_on_every_rank = torch.Generator().manual_seed(0)
        labels = torch.randint(shape.n * self._world, (shape.rows, 1), generator=same_on_every_rank).to(self._device)

        def backward(losses: Tensor) -> None:
            _backward(losses.mean(), None, x, layer)

        return [
            Variant(STOCK, lambda: backward(vocab_parallel_cross_entropy(layer(x)[0], labels))),
            Variant(MC2, lambda: backward(mc2.linear_cross_entropy(x, layer.weight, labels, group=self._group))),
        ]

    def moe_layer(self, shape: Shape, local_experts: int) -> list[Variant]:
        """Forward and backward. ``shape`` is one rank's tokens, the hidden size and an expert's width."""
        layer = gpt.build_moe_layer(gpt.moe_config(shape.k, shape.n, local_experts, self._dtype), self._device)
        generator = torch.Generator("cpu").manual_seed(dist.get_rank())
        x, grad = torch.randn(2, shape.rows, 1, shape.k, generator=generator).to(self._device, self._dtype)
        x = x.clone().requires_grad_()

        def run() -> None:
            _backward(layer(x)[0], grad, x, layer)

        return [Variant(STOCK, run), Variant(MC2, run, fused)]

    def moe_step(self, shape: Shape) -> list[Variant]:
        config = gpt.moe_config(shape.k, shape.n, LOCAL_EXPERTS, self._dtype)
        length, vocabulary = shape.rows * self._world // _MOE_BATCH, shape.k
        network = gpt.build_gpt(config, vocabulary, length, self._device)
        tokens = torch.randint(vocabulary, (_MOE_BATCH, length + 1)).to(self._device)
        run = gpt.training_step(network, tokens, self._group)
        return [Variant(STOCK, run), Variant("--no-mc2-moe", run, partial(fused, moe=False)), Variant(MC2, run, fused)]

    def _layer(self, kind: str, shape: Shape) -> Any:
        if kind == PAIR:
            return _Pair(self._layer("column", shape), self._layer("row", Shape(shape.rows, shape.n, shape.k)))
        return gpt.build_linear(kind, shape.k, shape.n, self._dtype, self._device)

    def _forward_and_backward(self, layer: Any, kind: str, shape: Shape) -> Callable[[], None]:
        x = self._input(kind, shape).unsqueeze(1).requires_grad_()
        grad = self._random(
            shape.rows // (1 if kind == "column" else self._world), 1, shape.k if kind == PAIR else shape.n
        )
        return lambda: _backward(layer(x)[0], grad, x, layer)

    def _transfers(self, transfers: list[tuple[str, int]], rows: int) -> list[Variant]:
        """The transfers alone, done in each possible way."""
        whole = self._random(rows, transfers[0][1])
        sent = [whole[: rows // self._world] if op == GATHER else whole for op, _ in transfers]

        def run(ways: tuple[Callable[[Tensor], Tensor], ...]) -> None:
            for way, tensor in zip(ways, sent, strict=True):
                way(tensor)

        by_way = zip(*(self._ways(op, rows, width) for op, width in transfers), strict=True)
        return [Variant(TRANSFER, partial(run, ways)) for ways in by_way]

    def _ways(self, op: str, rows: int, width: int) -> list[Callable[[Tensor], Tensor]]:
        shards = (rows // self._world,) * self._world
        call = SharedCall(
            op=op, shards=shards, k=width, n=width, dtype=self._dtype, device=self._device, group=self._group
        )
        kinds = [exchange.COLLECTIVES, exchange.ALL_TO_ALL, *[exchange.SENDS] * schedules.can_send_directly(call)]
        return [partial(lambda by, x: pipelined.start(call, exchange.Exchange(call, by), x)(), by) for by in kinds]

    def _input(self, kind: str, shape: Shape) -> Tensor:
        return self._random(shape.rows // (1 if kind == "row" else self._world), shape.k)

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size).to(self._device, self._dtype)


def _against_stock(ours: Callable[[], object], stock: Callable[[], object]) -> list[Variant]:
    return [Variant(STOCK, stock), *(Variant(name, ours, partial(fused, **given)) for name, given in _SETTINGS)]


def _backward(out: Tensor, grad: Tensor | None, x: Tensor, layer: torch.nn.Module) -> None:
    torch.autograd.grad(out, [x, *(p for p in layer.parameters() if p.requires_grad)], grad)

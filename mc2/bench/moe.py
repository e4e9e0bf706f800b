"""A real MoE layer for ``verify`` and ``bench``, and the benchmark's cases on it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from mc2.bench import gpt
from mc2.bench.cases import MC2, STOCK, fused
from mc2.bench.shapes import Shape
from mc2.bench.timing import Contender

_DEFAULT_SHAPE = Shape(1024, 1024, 512)
_LOCAL_EXPERTS, _TOP_K, _BATCH = 4, 2, 8


def config_for(hidden: int, width: int, local_experts: int, dtype: torch.dtype) -> Any:
    """The ranks that split the attention each hold whole experts."""
    from megatron.core.transformer.moe import experts

    world = gpt.tensor_parallel_group().size()
    has_kernels = hasattr(experts, "GroupedMLP") and experts.gg.grouped_gemm_is_available()  # MindSpeed's, on an NPU
    return gpt.transformer_config(
        hidden,
        world * max(1, hidden // (32 * world)),
        2,
        dtype,
        num_moe_experts=local_experts * world,
        expert_model_parallel_size=world,
        expert_tensor_parallel_size=1,
        moe_ffn_hidden_size=width,
        moe_router_topk=_TOP_K,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=has_kernels and dtype == torch.bfloat16,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
    )


def build_layer(config: Any, device: torch.device) -> Any:
    layer = gpt.build_gpt(config, config.hidden_size, 1, device).decoder.layers[0].mlp
    generator = torch.Generator("cpu").manual_seed(torch.distributed.get_rank())
    for weight in layer.experts.parameters():  # Megatron would give every rank the same experts
        weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator, device="cpu"))
    return layer


def plan(
    shapes: list[Shape] | None, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, str, Callable[[], list[Contender]]]]:
    """A shape is one rank's tokens, the hidden size and an expert's width."""
    for shape in shapes or [_DEFAULT_SHAPE]:
        for count, name in ((_LOCAL_EXPERTS, f"{_LOCAL_EXPERTS} experts"), (1, "one expert")):
            yield f"MoE layer, {name} a rank", str(shape), partial(_layer, shape, count, dtype, device)
    if not shapes:
        yield "MoE step", f"{_DEFAULT_SHAPE}, 2 layers", partial(_step, _DEFAULT_SHAPE, dtype, device)


def _layer(shape: Shape, local_experts: int, dtype: torch.dtype, device: torch.device) -> list[Contender]:
    layer = build_layer(config_for(shape.k, shape.n, local_experts, dtype), device)
    generator = torch.Generator("cpu").manual_seed(torch.distributed.get_rank())
    x, grad = torch.randn(2, shape.rows, 1, shape.k, generator=generator, device="cpu").to(device, dtype)
    x = x.clone().requires_grad_()

    def run() -> None:
        torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], grad)

    return [Contender(STOCK, run, is_stock=True), Contender(MC2, run, fused)]


def _step(shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Contender]:
    group = gpt.tensor_parallel_group()
    length, vocabulary = shape.rows * group.size() // _BATCH, shape.k
    network = gpt.build_gpt(config_for(shape.k, shape.n, _LOCAL_EXPERTS, dtype), vocabulary, length, device)
    run = gpt.training_step(network, torch.randint(vocabulary, (_BATCH, length + 1)).to(device), group)
    return [
        Contender(STOCK, run, is_stock=True),
        Contender("--no-mc2-moe", run, partial(fused, moe=False)),
        Contender(MC2, run, fused),
    ]

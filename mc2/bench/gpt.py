"""The real megatron.core groups, layers and GPTModel that ``verify`` and ``bench`` run."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from mc2.core import devices


def start_megatron(tensor_parallel: int, timeout_seconds: int) -> dist.ProcessGroup:
    """Make Megatron's groups, and return this rank's tensor-parallel one."""
    from megatron.core import parallel_state
    from megatron.core import tensor_parallel as layers

    parallel_state.initialize_model_parallel(
        tensor_parallel,
        expert_model_parallel_size=tensor_parallel,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=math.ceil(timeout_seconds / 60),
        create_gloo_process_groups=False,
    )
    layers.model_parallel_cuda_manual_seed(0)
    return tensor_parallel_group()


def restart_megatron(timeout_seconds: int) -> dist.ProcessGroup:
    """A new tensor-parallel group, for which the vendor's operators have no mode yet.

    A group keeps the mode of its first fused call, and an Atlas A2 fuses on one group until that is destroyed.
    """
    from megatron.core import parallel_state

    group = tensor_parallel_group()
    size = group.size()
    devices.line_up(None, devices.transfer_device())
    parallel_state.destroy_model_parallel()
    if group in dist.distributed_c10d._world.pg_map:  # most releases of Megatron only forget it
        dist.destroy_process_group(group)
    return start_megatron(size, timeout_seconds)


def tensor_parallel_group() -> dist.ProcessGroup:
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group()


def transformer_config(hidden: int, heads: int, layers: int, dtype: torch.dtype, **options: Any) -> Any:
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    tensor_parallel = parallel_state.get_tensor_model_parallel_world_size()
    return TransformerConfig(
        num_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        tensor_model_parallel_size=tensor_parallel,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **{"sequence_parallel": tensor_parallel > 1, **options},
    )


def build_linear(kind: str, k: int, n: int, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """A column or a row layer whose weight's shard is ``[n, k]``. ``options`` go to its config."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    world = tensor_parallel_group().size()
    arguments = {
        "config": transformer_config(world, world, 1, dtype, **options),
        "init_method": partial(torch.nn.init.normal_, std=0.02),
        "bias": False,
        "skip_bias_add": False,
    }
    if kind == "column":
        return ColumnParallelLinear(k, n * world, **arguments).to(device, dtype)
    return RowParallelLinear(k * world, n, input_is_parallel=True, **arguments).to(device, dtype)


def build_gpt(config: Any, vocabulary: int, length: int, device: torch.device) -> Any:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec(config.num_moe_experts, config.moe_grouped_gemm, normalization=config.normalization)
    return GPTModel(config, spec, vocabulary, length).to(device, config.params_dtype)


def moe_config(hidden: int, width: int, local_experts: int, dtype: torch.dtype) -> Any:
    """The ranks that split the attention each hold whole experts."""
    from megatron.core.transformer.moe import experts

    world = tensor_parallel_group().size()
    has_kernels = hasattr(experts, "GroupedMLP") and experts.gg.grouped_gemm_is_available()  # MindSpeed's, on an NPU
    return transformer_config(
        hidden,
        world * max(1, hidden // (32 * world)),
        2,
        dtype,
        num_moe_experts=local_experts * world,
        expert_model_parallel_size=world,
        expert_tensor_parallel_size=1,
        moe_ffn_hidden_size=width,
        moe_router_topk=2,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=has_kernels and dtype == torch.bfloat16,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
    )


def build_moe_layer(config: Any, device: torch.device) -> Any:
    layer = build_gpt(config, config.hidden_size, 1, device).decoder.layers[0].mlp
    generator = torch.Generator("cpu").manual_seed(dist.get_rank())
    for weight in layer.experts.parameters():  # Megatron would give every rank the same experts
        weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator, device="cpu"))
    return layer


def freeze_linears(model: Module) -> None:
    """Leave only the embeddings and the norms to train, so that gradients must still pass through every linear."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("linear_" not in name and "output_layer" not in name)


def training_step(model: Module, tokens: Tensor, group: dist.ProcessGroup) -> Callable[[], None]:
    """Forward, backward and an SGD update."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def run() -> None:
        loss_and_backward(model, tokens, group)
        optimizer.step()
        optimizer.zero_grad()

    return run


def loss_and_backward(model: Module, tokens: Tensor, group: dist.ProcessGroup, scale: float = 1.0) -> Tensor:
    """The mean loss on ``[batch, length + 1]`` tokens. It leaves complete gradients, times ``scale``, in ``.grad``."""
    model.zero_grad()
    batch, length = tokens.shape[0], tokens.shape[1] - 1
    positions = torch.arange(length, device=tokens.device)
    future = (positions[None] > positions[:, None])[None, None]
    loss = model(tokens[:, :-1], positions.expand(batch, -1), future, labels=tokens[:, 1:]).float().mean()
    (loss * scale).backward()
    parts = [p.grad for p in model.parameters() if p.grad is not None and getattr(p, "sequence_parallel", False)]
    if parts:
        total = torch.cat([grad.flatten() for grad in parts])
        dist.all_reduce(total, group=group)
        for grad, summed in zip(parts, total.split([grad.numel() for grad in parts]), strict=True):
            grad.copy_(summed.view_as(grad))
    return loss.detach()

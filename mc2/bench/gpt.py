"""The real megatron.core GPTModel that ``verify`` and ``bench`` train."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module


def start_megatron(tensor_parallel: int, timeout_seconds: int) -> dist.ProcessGroup:
    """Make Megatron's groups, and return this rank's tensor-parallel one."""
    from megatron.core import parallel_state
    from megatron.core import tensor_parallel as layers

    parallel_state.initialize_model_parallel(
        tensor_parallel, distributed_timeout_minutes=math.ceil(timeout_seconds / 60), create_gloo_process_groups=False
    )
    layers.model_parallel_cuda_manual_seed(0)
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
        sequence_parallel=tensor_parallel > 1,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **options,
    )


def build_gpt(config: Any, vocabulary: int, length: int, device: torch.device) -> Module:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec(normalization=config.normalization)
    return GPTModel(config, spec, vocabulary, length).to(device, config.params_dtype)


def freeze_linears(model: Module) -> None:
    """Leave only the embeddings and the norms to train, so that gradients must still pass through every linear."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("linear_" not in name and "output_layer" not in name)


def loss_and_backward(model: Module, tokens: Tensor, group: dist.ProcessGroup, scale: float = 1.0) -> Tensor:
    """The mean loss on ``[batch, length + 1]`` tokens. It leaves complete gradients, times ``scale``, in ``.grad``."""
    model.zero_grad()
    batch, length = tokens.shape[0], tokens.shape[1] - 1
    positions = torch.arange(length, device=tokens.device)
    future = (positions[None] > positions[:, None])[None, None]
    loss = model(tokens[:, :-1], positions.expand(batch, -1), future, labels=tokens[:, 1:]).float().mean()
    (loss * scale).backward()
    partial = [p.grad for p in model.parameters() if p.grad is not None and getattr(p, "sequence_parallel", False)]
    if partial:
        total = torch.cat([grad.flatten() for grad in partial])
        dist.all_reduce(total, group=group)
        for grad, summed in zip(partial, total.split([grad.numel() for grad in partial]), strict=True):
            grad.copy_(summed.view_as(grad))
    return loss.detach()

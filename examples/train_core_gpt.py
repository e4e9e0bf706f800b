"""A training script that uses megatron.core alone, and knows nothing of mc2.

torchrun --standalone --nproc-per-node 2 -m mc2 run examples/train_core_gpt.py --use-mc2
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

LENGTH = 64


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--no-sequence-parallel", action="store_true")
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    world, device = dist.get_world_size(), torch.cuda.current_device()
    parallel_state.initialize_model_parallel(world)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64 * world,
        num_attention_heads=2 * world,
        tensor_model_parallel_size=world,
        sequence_parallel=world > 1 and not args.no_sequence_parallel,
        use_cpu_initialization=True,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=256, max_sequence_length=LENGTH).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3), [model])

    with open(__file__, "rb") as source:
        windows = torch.tensor(list(source.read()), device=device).unfold(0, LENGTH + 1, LENGTH)
    positions = torch.arange(LENGTH, device=device)
    future = (positions[None] > positions[:, None])[None, None]
    for step in range(args.steps):
        tokens = windows.roll(-4 * step, 0)[:4]
        model.zero_grad_buffer()
        loss = model(tokens[:, :-1], positions.expand(4, -1), future, labels=tokens[:, 1:]).mean()
        loss.backward()
        finalize_model_grads([model])
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

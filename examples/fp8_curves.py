"""Train a small dense GPT and a small MoE in full precision and in FP8, from several seeds, and draw the losses.

torchrun --standalone --nproc-per-node 2 -m mc2 run examples/fp8_curves.py --chart docs/fp8.png
"""

import argparse
import itertools
import math
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

import mc2

LENGTH, BATCH, HELD_OUT, RATE = 64, 8, 256, 2e-3
MODELS = {
    "dense GPT": {},
    "MoE": {"num_moe_experts": 4, "moe_ffn_hidden_size": 128, "moe_aux_loss_coeff": 0.01},
}
PRECISIONS = ("full", "fp8")


def build(options: dict, seed: int) -> DistributedDataParallel:
    world = dist.get_world_size()
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        ffn_hidden_size=256,
        num_attention_heads=4,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=world,
        sequence_parallel=world > 1,
        expert_model_parallel_size=world if options else 1,
        expert_tensor_parallel_size=1,
        moe_token_dispatcher_type="alltoall",
        **options,
    )
    spec = get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm")
    gpt = GPTModel(config, spec, 256, LENGTH, position_embedding_type="rope").cuda()
    return DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)


def loss_on(model: DistributedDataParallel, tokens: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(LENGTH, device=tokens.device)
    future = (positions[None] > positions[:, None])[None, None]
    return model(tokens[:, :-1], positions.expand(len(tokens), -1), future, labels=tokens[:, 1:]).mean()


def train(model: DistributedDataParallel, windows: torch.Tensor, steps: int) -> tuple[list[float], float]:
    """Each step's loss, and the held-out loss at the end. No window is seen twice, in the default 300 steps."""
    optimizer, losses = get_megatron_optimizer(OptimizerConfig(lr=RATE), [model]), []
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = RATE * min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)
        model.zero_grad_buffer()
        (loss := loss_on(model, windows[HELD_OUT:].roll(-BATCH * step, 0)[:BATCH])).backward()
        finalize_model_grads([model])
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, loss_on(model, windows[:HELD_OUT]).item()


def draw(curves: dict, file: str) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(MODELS), sharey=True), MODELS, strict=True):
        for precision, style in zip(PRECISIONS, ("C0-", "C1--"), strict=True):
            smooth = F.avg_pool1d(torch.tensor(curves[name, precision]), 10)
            steps = range(10, 10 * smooth.shape[1] + 1, 10)
            axes.plot(steps, smooth.t(), style, linewidth=1)[0].set_label(precision)
        axes.set(title=f"{name}: a line for each seed", xlabel="step", ylabel="loss, mean of 10 steps")
        axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", default="fp8.png")
    args = parser.parse_args()
    if args.steps < 10 or args.seeds < 1:
        parser.error("give at least 10 steps and one seed")

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    world, leads = dist.get_world_size(), dist.get_rank() == 0
    parallel_state.initialize_model_parallel(world, expert_model_parallel_size=world, expert_tensor_parallel_size=1)
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH + 1, LENGTH)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].cuda()
    curves: dict = {}
    for name, seed, precision in itertools.product(MODELS, range(args.seeds), PRECISIONS):
        mc2.enable(precision=precision)
        losses, held_out = train(build(MODELS[name], seed), windows, args.steps)
        curves.setdefault((name, precision), []).append(losses)
        if leads:
            print(f"{name}, seed {seed}, {precision}: held-out loss {held_out:.4f}", flush=True)
    if leads:
        draw(curves, args.chart)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""An MLP of plain nn.Linear layers on the fused path, with no Megatron.

torchrun --standalone --nproc-per-node 2 examples/plain_pytorch.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

import mc2
from mc2.styles import ColwiseParallel, RowwiseParallel


def main() -> None:
    device_type = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
    mesh = init_device_mesh(device_type, (int(os.environ["WORLD_SIZE"]),))
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(device_type)
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
    parallelize_module(model, mesh, plan)

    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(4, 128, 256, device=device_type)  # [batch, this rank's part of the sequence, hidden]
    for step in range(3):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")
    if dist.get_rank() == 0:
        print(mc2.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

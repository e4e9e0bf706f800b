"""A small tensor-parallel model without Megatron."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, _redistribute, debug
from torch.distributed.tensor import parallel as theirs

from tests.support.pool import device

needs_fsdp2 = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on CPU")


def mesh_of(*shape, names=("tp",)):
    # The cache would hand out an equal mesh of an earlier test, whose groups are destroyed. Newer torch has two.
    in_python = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache
    getattr(debug, "_clear_sharding_prop_cache", in_python.cache_clear)()
    _redistribute._gen_transform_infos.cache_clear()  # on torch 2.6, it would keep an earlier embedding's mask
    return init_device_mesh(device().type, shape or (dist.get_world_size(),), mesh_dim_names=names)


def mlp(styles, mesh, dim, frozen=False, local=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(device())
    plan = {
        "0": styles.ColwiseParallel(input_layouts=Shard(dim), use_local_output=local),
        "2": styles.RowwiseParallel(output_layouts=Shard(dim), use_local_output=local),
    }
    theirs.parallelize_module(model, mesh, plan)
    model[0].weight.requires_grad_(not frozen)
    model[2].weight.requires_grad_(not frozen)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, x, steps=2):
    optimizer, record = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        leaf = x.detach().requires_grad_()
        out = whole(model(leaf))
        out.square().sum().backward()
        record += [out, whole(leaf.grad), {n: whole(p.grad) for n, p in model.named_parameters() if p.requires_grad}]
        optimizer.step()
    return record


def own_input(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(dist.get_rank())).to(device())

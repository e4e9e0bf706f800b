"""Plain PyTorch: meshes, and mc2's styles against PyTorch's own."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as theirs

import mc2
from mc2 import styles as ours
from mc2.core.log import logger
from tests.support.commands import ROOT, run_as_ranks, succeeded
from tests.support.plain_torch import mesh_of, mlp, needs_fsdp2, own_input, train
from tests.support.pool import device, on_ranks
from tests.support.unsharded import LINEAR, OPERATION, Case, assert_same, paths


@on_ranks(4)
@pytest.mark.parametrize("kind", LINEAR)
def test_a_one_dimensional_mesh_stands_for_its_group(kind):
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    case = Case(kind, group=mesh["tp"].get_group(), bias=False, seed=mesh["dp"].get_local_rank())
    assert_same(OPERATION[kind](case.x, case.weight.t(), mesh["tp"]), case.expected)
    case.check(LINEAR[kind](case.x, case.weight, group=mesh["tp"]))
    with pytest.raises(ValueError, match=r"2 dimensions\. Pass one"):
        LINEAR[kind](case.x, case.weight, group=mesh)


@on_ranks(2, 4)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_styles_train_as_pytorchs_own(dim, frozen):
    mesh, x = mesh_of(), own_input(3, 5, 8)
    fused, stock = mlp(ours, mesh, dim, frozen), mlp(theirs, mesh, dim, frozen)
    torch.testing.assert_close(train(fused, x), train(stock, x))
    assert [p.placements for p in fused.parameters()] == [p.placements for p in stock.parameters()]
    assert paths() == {"pipelined"}


@on_ranks(4)
@pytest.mark.parametrize("length", [8, 7, 2])
@pytest.mark.parametrize("placement", [Shard(1), Replicate()])
def test_dtensors_in_and_out_at_any_length(length, placement):
    mesh = mesh_of()
    x = distribute_tensor(own_input(3, length, 8), mesh, [placement])
    fused = mlp(ours, mesh, 1, local=False)
    torch.manual_seed(0)
    unsharded = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(device())
    torch.testing.assert_close(train(fused, x), train(unsharded, x.full_tensor()))
    assert fused(x).placements == (Shard(1),)


@needs_fsdp2
@on_ranks(4)
def test_with_fsdp2_on_a_two_by_two_mesh():
    mesh, x = mesh_of(2, 2, names=("dp", "tp")), own_input(3, 4, 8)
    fused, stock = (fully_shard(mlp(styles, mesh["tp"], 1), mesh=mesh["dp"]) for styles in (ours, theirs))
    torch.testing.assert_close(train(fused, x, steps=3), train(stock, x, steps=3))
    assert mc2.report().fused_calls == 3 * 4


@on_ranks(2)
def test_what_the_styles_cannot_do_is_refused_before_the_module_changes():
    class Rounding(nn.Linear):
        def forward(self, x):
            return x @ self.weight.round().t()

    class Linear(nn.Module):  # as peft's is called
        base_layer = weight = None

    mesh = mesh_of()
    for module, style, message in [
        (nn.Embedding(4, 4), ours.ColwiseParallel(), r"not a torch\.nn\.modules\.sparse\.Embedding"),
        (Rounding(4, 4), ours.ColwiseParallel(), "has a forward of its own"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), ours.RowwiseParallel(), "a computed weight"),
        (Linear(), ours.ColwiseParallel(), r"not a \S+test_linears\S+Linear\. Name its base_layer"),
        (nn.Linear(4, 5), ours.ColwiseParallel(), "cannot split"),
        (nn.Linear(5, 4), ours.RowwiseParallel(), "cannot split"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            theirs.parallelize_module(module, mesh, style)
        assert not isinstance(module.weight, DTensor)
    with pytest.raises(ValueError, match="must shard the sequence"):
        ours.RowwiseParallel(output_layouts=Replicate())
    with pytest.raises(ValueError, match="must shard the sequence"):
        mlp(ours, mesh, 1)(own_input(4, 8))


@on_ranks(2)
def test_a_plan_written_for_pytorchs_default_layouts_is_told_the_difference():
    plan = {"0": ours.ColwiseParallel, "1": ours.RowwiseParallel}
    with mock.patch.object(logger, "handle") as handle:
        plan = {name: style() for name, style in plan.items()}
    assert handle.call_count == (dist.get_rank() == 0)
    up, down = theirs.parallelize_module(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device()), mesh_of(), plan)
    with pytest.raises(ValueError, match=r"takes 4 features, and got 8\. .*PyTorch's default to a replicated tensor"):
        down(up(own_input(2, 3, 8)).view(2, 3, -1))  # as attention reshapes


@pytest.mark.slow
def test_the_example_runs_without_importing_megatron():
    program = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__'); "
    program += "assert 'megatron' not in sys.modules"
    result = run_as_ranks(2, [sys.executable, "-c", program, ROOT / "examples" / "plain_pytorch.py"])[0]
    assert "all_gather_matmul" in succeeded(result).stdout

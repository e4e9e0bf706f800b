"""Projections that share a gather, against the same module unsharded."""

import copy
import os
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import mc2
from mc2.autograd import passes
from mc2.styles import RowwiseParallel, SharedColwiseParallel
from tests.support import fake_npu, strict_transport
from tests.support.plain_torch import mesh_of, needs_fsdp2, whole
from tests.support.pool import on_ranks
from tests.support.timeline import exposed, timeline
from tests.support.unsharded import assert_same, integers


def each_once(m, x):
    return m.q(x), m.k(x), m.v(x)


class Projections(nn.Module):
    def __init__(self, use, width):
        super().__init__()
        self.use = use
        self.q, self.k, self.v = nn.Linear(width, 2 * width), nn.Linear(width, 4, bias=False), nn.Linear(width, 8)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data.copy_(integers(*parameter.shape, seed=seed, density=min(1, 8 / width)))

    def forward(self, x):
        return self.use(self, x)


def pair(mesh, use=each_once, dim=1, width=8, dtype=torch.float32, local=False):
    unsharded = Projections(use, width).to(dtype)
    style = SharedColwiseParallel("q", "k", "v", input_layouts=Shard(dim), use_local_output=local)
    return parallelize_module(copy.deepcopy(unsharded), mesh, style), unsharded


def results(model, x, needs_grad):
    """The outputs and every gradient, None included."""
    model.zero_grad()
    leaf = x.detach().requires_grad_(needs_grad)
    outputs = [whole(out) for out in model(leaf.clone())]
    sum((out * integers(*out.shape, seed=index)).sum() for index, out in enumerate(outputs)).backward()
    grads = [whole(tensor.grad) for tensor in (leaf, *model.parameters())]
    return outputs, [out.requires_grad for out in outputs], grads


def assert_alike(mesh, model, unsharded, dim=1, shape=(4, 7, 8), needs_grad=True):
    x = integers(*shape, seed=9).to(unsharded.q.weight.dtype)
    found = results(model, distribute_tensor(x, mesh, [Shard(dim)]), needs_grad)
    torch.testing.assert_close(found, results(unsharded, x, needs_grad), rtol=0, atol=0)


def transfers():
    counts = Counter()
    for entry in mc2.report(reset=True):
        counts[entry.operation] += entry.calls
    return counts["all_gather_matmul"], counts["matmul_reduce_scatter"], counts["all_gather"]


def in_place(change):
    def use(m, x):
        with torch.no_grad():  # so that no backward needs the old values
            q = m.q(x)
            change(m, x)
            return q, m.k(x), m.v(x)

    return lambda m, x: (*use(m, x), m.q(x))


def own_part(x):
    return x.to_local() if isinstance(x, DTensor) else x


def first_within(context):
    def use(m, x):
        with context():
            q = m.q(x)
        return q, m.k(x), m.v(x)

    return use


# Each use of the projections, with its forward gathers, its scatters and its gathers for the weights' gradients.
USES = {
    "each once": (each_once, (1, 1, 1)),
    "backwards": (lambda m, x: (m.v(x), m.k(x), m.q(x)), (1, 1, 1)),
    "one skipped": (lambda m, x: (m.q(x), m.v(x)), (1, 1, 1)),
    "one twice": (lambda m, x: (m.q(x), m.k(x).mul_(2), m.k(x), m.v(x).relu_()), (2, 2, 2)),
    "cross-attention": (lambda m, x: (m.q(x), m.k(memory := x * 2), m.v(memory)), (2, 2, 2)),
    "input changed": (in_place(lambda m, x: x.mul_(2)), (3, 1, 1)),
    "its shard changed": (in_place(lambda m, x: own_part(x).mul_(2)), (3, 1, 1)),
    "weight changed": (in_place(lambda m, x: m.v.weight.neg_()), (3, 1, 1)),
    "first under no_grad": (first_within(torch.no_grad), (2, 1, 1)),
    "first under autocast": (first_within(lambda: torch.autocast("cpu")), (2, 2, 2)),
    "checkpoint inside": (lambda m, x: (checkpoint(m.q, x, use_reentrant=False), m.k(x), m.v(x)), (3, 2, 2)),
    "reentrant inside": (lambda m, x: (checkpoint(m.q, x, use_reentrant=True), m.k(x), m.v(x)), (3, 2, 2)),
}


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("name", USES)
def test_any_use_gives_the_unsharded_results(name):
    if name == "checkpoint inside" and torch.__version__ < "2.8":
        pytest.skip("this torch cannot tell which saved-tensor hooks are in force")
    mesh, (use, expected) = mesh_of(), USES[name]
    model, unsharded = pair(mesh, use)
    assert_alike(mesh, model, unsharded)
    assert transfers() == expected


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(("dim", "length", "regathers"), [(0, 8, True), (1, 1, True), (1, 7, False)])
def test_frozen_and_trainable_projections_together(dim, length, regathers):
    mc2.turbo_config.all_gather_recomputation = regathers
    mesh = mesh_of()
    models = pair(mesh, dim=dim)
    for frozen, needs_grad in (("q", True), ("qv", False), ("qkv", True)):
        for model in models:
            for name in frozen:
                model.get_submodule(name).requires_grad_(False)
        assert_alike(mesh, *models, dim, (4, length, 8) if dim else (length, 8), needs_grad)
        assert transfers() == (1, needs_grad, regathers and frozen != "qkv")


@on_ranks(2, cpu_only=True)
def test_without_a_backward_pass_and_that_nothing_outlives_the_call():
    def use(m, x):
        q = m.q(x)
        x.mul_(2)
        return q, m.k(x)

    mesh, x = mesh_of(), integers(2, 3, 8).float()
    model, unsharded = pair(mesh, use)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            sharded = distribute_tensor(x, mesh, [Shard(1)])
            torch.testing.assert_close([*map(whole, model(sharded))], [*unsharded(x.clone())])
        alive, sharded = weakref.ref(sharded), None
        assert alive() is None


@on_ranks(2, cpu_only=True)
def test_backward_refuses_an_input_that_changed_after_it_was_saved():
    mesh = mesh_of()
    model, _ = pair(mesh, local=True)
    row = parallelize_module(nn.Linear(8, 4), mesh, RowwiseParallel(output_layouts=Shard(1)))

    def backward_after_a_change(project, dim):
        x = distribute_tensor(torch.ones(2, 4, 8), mesh, [Shard(dim)]).requires_grad_().clone()
        out = project(x)
        x.mul_(2)
        del x
        out.sum().backward()

    for module, project, dim in ((model, lambda x: model(x)[1], 1), (model, model.q, 1), (row, row, 2)):
        module.requires_grad_(False)
        backward_after_a_change(project, dim)  # a frozen weight saves no input
        module.requires_grad_(True)
        with pytest.raises(RuntimeError, match=r"modified .*inplace"):
            backward_after_a_change(project, dim)


@needs_fsdp2
@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(("wrapped", "gathers"), [("", 1), ("k", 3)])
def test_with_fsdp2_around_the_parent_or_a_projection(wrapped, gathers):
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    model, unsharded = pair(mesh["tp"])
    for name in (*wrapped, ""):
        fully_shard(model.get_submodule(name), mesh=mesh["dp"], reshard_after_forward=True)
    for _ in range(2):
        assert_alike(mesh["tp"], model, unsharded)
        assert transfers() == (gathers,) * 3


@on_ranks(2, cpu_only=True)
def test_the_weights_are_not_copied_unless_they_have_moved_apart():
    mesh = mesh_of()
    model, unsharded = pair(mesh)
    assert [(n, p.shape, p.placements) for n, p in model.named_parameters()] == [
        (n, p.shape, (Shard(0),)) for n, p in unsharded.named_parameters()
    ]
    for dtype, copies in ((torch.float32, False), (torch.float64, True)):
        with mock.patch.object(passes, "product", wraps=passes.product) as product:
            assert_alike(mesh, model.to(dtype), unsharded.to(dtype))
        own = model.q.weight.to_local().data_ptr()
        assert [call.args[2].data_ptr() != own for call in product.call_args_list] == [copies] * 2


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("frozen", [False, True])
def test_the_transfers_are_overlapped_or_reach_the_vendors_operators(frozen):
    mesh = mesh_of()
    model, unsharded = pair(mesh, dim=0, width=256, dtype=torch.bfloat16, local=True)
    model.requires_grad_(not frozen)
    x = integers(64, 256).bfloat16()
    rank = mesh.get_local_rank()
    expected = unsharded(x.requires_grad_())
    sum(out.sum() for out in expected).backward()

    def check():
        own = x.detach().chunk(2)[rank].requires_grad_()
        outputs = model(own)
        sum(out.sum() for out in outputs).backward()
        for out, right in zip(outputs, expected, strict=True):
            assert_same(out, right.chunk(2, -1)[rank])
        assert_same(own.grad, x.grad.chunk(2)[rank])

    with strict_transport.on("cuda"), mc2.turbo_config.override(schedule="collective"), timeline() as events:
        check()
    assert "send1" in events
    assert exposed(events) == []
    with fake_npu.installed() as fake, mc2.turbo_config.override(backend="ascend"):
        check()
    assert fake.calls == [("gather", False), ("scatter", None)][: 1 + frozen]


@on_ranks(2, cpu_only=True)
def test_a_compiled_module_is_one_graph():
    mesh = mesh_of()
    model, unsharded = pair(mesh)
    counter = CompileCounterWithBackend("aot_eager")
    # The patches for Megatron on CPU switch Dynamo off.
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"), torch._dynamo.config.patch(disable=False):
        model.compile(backend=counter, fullgraph=True)
        assert_alike(mesh, model, unsharded, shape=(2, 4, 8))
    assert counter.frame_count == 1


@on_ranks(2, cpu_only=True)
def test_names_that_cannot_share_are_refused_before_the_module_changes():
    mesh, model = mesh_of(), nn.Sequential(nn.Linear(4, 4), nn.Linear(6, 4), nn.ReLU())
    for names, message in [("", "names"), ("00", "different"), ("01", "one input width"), ("02", "ReLU"), ("09", "9")]:
        with pytest.raises((AttributeError, TypeError, ValueError), match=message):
            parallelize_module(model, mesh, SharedColwiseParallel(*names, input_layouts=Shard(1)))
    assert not isinstance(model[0].weight, DTensor)

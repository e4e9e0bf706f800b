"""LoRA: gradients, traffic, and Megatron's training machinery."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mc2
from mc2.layers.model_layers import parallel_linears, shard_of
from mc2.lora.adapter import split_dims
from mc2.lora.injection import adapters_of
from tests.support import models
from tests.support.adapters import RANK, adapted, adapted_layer, assert_same_parameters, snapshot
from tests.support.models import Trainer, assert_agree
from tests.support.pool import on_ranks, run_on
from tests.support.unsharded import Case, Trace, assert_same, saved_tensors

pytestmark = pytest.mark.megatron
both = pytest.mark.parametrize("kind", ["column", "row"])


@on_ranks(1, 2, 4)
@both
@pytest.mark.parametrize("fused", [True, False])
def test_a_loss_on_one_ranks_tokens_gives_the_unsharded_gradients(kind, fused):
    group = models.start()
    case = Case(kind, trains="x", group=group)
    linear, factors = adapted_layer(case)
    x, grad = case._x.detach().requires_grad_(), case._grad.clone()
    grad[4:] = 0
    whole = F.linear(x, case._weight + 2 * factors["lora_B"] @ factors["lora_A"], case._bias)
    whole.backward(grad)

    mc2.enable() if fused else None
    out, _ = linear.layer(case.x)
    out.backward(case._shard(grad, "out").to(out))
    assert_same(out, case._shard(whole, "out"))
    assert_same(case.x.grad, case._shard(x.grad, "x"))
    assert [name for name, p in linear.layer.named_parameters() if p.requires_grad] == ["lora_A", "lora_B"]
    for name, dim in split_dims(linear.is_column).items():
        factor = getattr(linear.layer, name)
        assert factor.tensor_model_parallel == (dim is not None)
        if factor.sequence_parallel:
            dist.all_reduce(factor.grad, group=group)
        assert_same(factor.grad, shard_of(factors[name].grad, dim, linear))


@on_ranks(2)
@both
def test_one_full_width_transfer_each_way_and_nothing_large_is_kept_or_formed(kind):
    case = Case(kind, rows=5, middle=(), k=16, n=12, trains="x", group=models.start())
    layer = adapted_layer(case)[0].layer
    mc2.enable(chunks=1)
    with Trace() as forward, saved_tensors() as saved:
        out, _ = layer(case.x)
    with Trace() as backward:
        out.backward(case.grad)
    width = 16 if kind == "column" else 12
    assert sorted(t.shape[1] for t in forward.sent) == [RANK, width]
    assert [t.shape[1] for t in backward.sent if t.shape[1] != RANK] == [width]
    assert max(t.numel() for t in saved if t.data_ptr() != layer.weight.data_ptr()) == case.x.numel()
    assert not {(12, 16), (16, 12)} & (forward.shapes | backward.shapes)


@on_ranks(2)
@both
def test_a_small_update_survives_bf16(kind):
    case = Case(kind, dtype=torch.bfloat16, bias=False, trains="", group=models.start())
    layer = adapted_layer(case)[0].layer
    with torch.no_grad():
        x = torch.ones_like(case.x)
        layer.weight.copy_(torch.tensor([1, -1]).repeat(4))  # the base output is 0
        layer.lora_A.fill_(2**-10), layer.lora_B.fill_(2**-10)  # 1 + their product is 1 in bf16
    mc2.enable()
    out, _ = layer(x)
    assert out.dtype == torch.bfloat16
    assert out.eq(2 * RANK * layer.input_size * 2**-20).all()
    assert layer.lora_A.dtype == torch.float32


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "options"), [("column", {"gather_output": True}), ("row", {"input_is_parallel": False})]
)
def test_layers_that_take_or_give_all_features(kind, options):
    case = Case(kind, trains="", bias=False, group=models.start())
    linear, factors = adapted_layer(case, config={"sequence_parallel": False}, **options)
    expected = F.linear(case._x, case._weight + 2 * factors["lora_B"] @ factors["lora_A"])
    assert_same(linear.layer(input_=case._x.to(case.x))[0], expected)


def train_and_save(path, family="gpt", trainer=None, **options):
    """The whole factors after three steps of Megatron's own training."""
    import safetensors.torch

    model = adapted(family, **options)
    Trainer(model, **trainer or {}, lr=0.1).run()
    for linear, _ in adapters_of(model):
        replica = linear.layer.lora_A if linear.is_column else linear.layer.lora_B
        highest = replica.detach().clone()
        dist.all_reduce(highest, dist.ReduceOp.MAX, mc2.layers.model_layers.group_of(linear.layer))
        assert torch.equal(replica, highest)
    mc2.lora.save(model, path)
    return safetensors.torch.load_file(path / "adapter.safetensors")


FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("gpt", (2, 1), {}),
        ("llama", (4, 1), {}),
        ("gpt", (2, 1), {"sequence_parallel": False}),
        ("gpt", (2, 1), FULL_RECOMPUTE),
        ("gpt", (2, 1), {"recompute_granularity": "selective", "recompute_modules": ["mlp"], "targets": "linear_fc1"}),
        ("llama", (2, 2), FULL_RECOMPUTE),
        ("moe", (2, 1), {}),
        ("moe-overlap", (2, 1), {}),
    ],
)
def test_training_gives_the_factors_of_one_unfused_rank(family, layout, options, tmp_path):
    plain = {"targets": options.get("targets")}
    (expected,) = run_on(1, trained, path=tmp_path / "a", family=family, layout=(1, 1), options=plain)
    found = run_on(layout[0] * layout[1], trained, path=tmp_path / "b", family=family, layout=layout, options=options)[
        0
    ]
    assert_agree(*({key: torch.tensor(value) for key, value in side.items()} for side in (found, expected)), 2e-5)


def trained(path, family, layout, options):
    models.start(*layout)
    mc2.enable() if layout != (1, 1) else None
    return {key: value.tolist() for key, value in train_and_save(path, family, **options).items()}


@on_ranks(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_distributed_optimizer_with_overlap_trains_as_the_plain_one(dtype, tmp_path):
    models.start(tp=2)
    mc2.enable()
    options = {"dtype": dtype, "gradient_accumulation_fusion": True}
    plain = train_and_save(tmp_path / "a", **options)
    sharded = train_and_save(tmp_path / "b", trainer={"overlap": True, "distributed_optimizer": True}, **options)
    assert_agree(sharded, plain, 1e-5 if dtype == torch.float32 else 1e-2)


@on_ranks(2)
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_dropout_is_replayed_by_recompute_and_off_in_eval(sequence_parallel):
    models.start()
    mc2.enable()
    options = {"dropout": 0.5, "sequence_parallel": sequence_parallel}
    dropped = models.gradients(adapted(**options), models.tokens())
    assert_agree(models.gradients(adapted(**options, **FULL_RECOMPUTE), models.tokens()), dropped)
    whole = models.gradients(adapted(sequence_parallel=sequence_parallel), models.tokens())
    assert dropped["loss"] != whole["loss"]
    assert_agree(models.gradients(adapted(**options).eval(), models.tokens()), whole)


@on_ranks(2)
def test_inject_keeps_the_base_names_and_the_output():
    models.start()
    model = models.build()
    base, before = copy.deepcopy(model.state_dict()), models.token_losses(model, models.tokens())
    mc2.lora.inject(model, rank=2)
    added = model.state_dict().keys() - base.keys()
    assert added == {name for name, p in model.named_parameters() if p.requires_grad}
    assert len(added) == 2 * 4 * 2
    model.load_state_dict(base, strict=True)
    assert torch.equal(models.token_losses(model, models.tokens()), before)
    with pytest.raises(ValueError, match="Load both or neither"):
        model.load_state_dict({k: v for k, v in model.state_dict().items() if "lora_B" not in k}, strict=False)


@on_ranks(2)
@pytest.mark.parametrize("family", ["gpt", "llama", "moe"])
def test_merge_keeps_the_output_and_leaves_a_plain_model(family):
    models.start()
    model = adapted(family)
    before = models.token_losses(model, models.tokens())
    mc2.lora.merge(model)
    torch.testing.assert_close(models.token_losses(model, models.tokens()), before)
    assert model.state_dict().keys() == models.build(family).state_dict().keys()
    with pytest.raises(ValueError, match="no adapters"):
        mc2.lora.merge(model)


@on_ranks(1)
def test_bad_arguments_change_nothing():
    models.start()
    model = models.build()
    for arguments, message in [
        ({"targets": ["linear_qkv", "q_proj"]}, r"matches 'q_proj'.*decoder.layers.\*.self_attention.linear_proj"),
        ({"targets": "output_layer"}, "matches 'output_layer'"),  # it is tied
        ({"targets": []}, "one or more names"),
        ({"rank": 0}, "1 or more"),
        ({"rank": 10**9}, "exceeds the widest layer, 128"),
        ({"alpha": float("nan")}, "above 0"),
        ({"dropout": 1}, "below 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            mc2.lora.inject(model, **arguments)
    allocations = [*[mock.DEFAULT] * 3, torch.OutOfMemoryError]
    with mock.patch("torch.zeros", wraps=torch.zeros, side_effect=allocations), pytest.raises(torch.OutOfMemoryError):
        mc2.lora.inject(model)
    assert_same_parameters(model, snapshot(models.build()))
    with pytest.raises(ValueError, match="this Linear is not a Megatron model"):
        mc2.lora.inject(torch.nn.Linear(2, 2))
    foreign = models.build()
    for linear in parallel_linears(foreign):
        foreign.set_submodule(linear.name, torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="linear_fc1 is another kind"):
        mc2.lora.inject(foreign)
    with pytest.raises(ValueError, match="meta device"):
        mc2.lora.inject(models.build().to("meta"))
    with pytest.raises(ValueError, match="already has adapters"):
        mc2.lora.inject(adapted())
    with pytest.raises(ValueError, match="before wrapping"):
        mc2.lora.inject(Trainer(model).ddp)

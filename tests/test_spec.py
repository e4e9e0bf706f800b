"""The norm + column layer, and the GPT layer spec that uses it."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mc2
from tests.support import models
from tests.support.models import Trainer, assert_agree
from tests.support.pool import device, on_ranks
from tests.support.specs import both_specs, norm_layer, renamed
from tests.support.unsharded import Case, paths, saved_tensors

pytestmark = pytest.mark.megatron
norms = pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])


@on_ranks(1, 2, 4)
@norms
@pytest.mark.parametrize("zero_centred", [False, True])
@pytest.mark.parametrize(("trains", "recompute"), [("xwb", True), ("xwb", False), ("xb", True)])
def test_the_layer_matches_the_unsharded_norm_and_linear(normalization, zero_centred, trains, recompute):
    case = Case("column", trains=trains if dist.get_world_size() > 1 else "xwb", group=models.start())
    layer = norm_layer(case, normalization=normalization, layernorm_zero_centered_gamma=zero_centred)
    assert layer.layer_norm_weight.eq(0 if zero_centred else 1).all()
    names = ["layer_norm_weight", "layer_norm_bias"][: 2 if normalization == "LayerNorm" else 1]
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias", *names]
    whole = {name: torch.linspace(-1, 2, 8).double().roll(i).requires_grad_() for i, name in enumerate(names)}
    layer.load_state_dict(whole, strict=False)

    x, weight, bias = (tensor.detach().requires_grad_() for tensor in (case._x, case._weight, case._bias))
    centred = x - x.mean(-1, keepdim=True) if normalization == "LayerNorm" else x
    unit = centred / (centred.square().mean(-1, keepdim=True) + layer.config.layernorm_epsilon).sqrt()
    normalized = unit * (whole["layer_norm_weight"] + zero_centred) + whole.get("layer_norm_bias", 0)
    expected = F.linear(normalized, weight, bias)
    expected.backward(case._grad)

    mc2.enable(all_gather_recomputation=recompute)
    out, _ = layer(case.x)
    out.backward(case.grad)
    found = {"out": out, "x": case.x.grad, "b": case.bias.grad, "w": case.weight.grad}
    right = {"out": expected, "x": x.grad, "b": bias.grad, "w": weight.grad}
    right = {role: case._shard(tensor, role) for role, tensor in right.items() if role in ("out", *case.trains)}
    for name in names:
        found[name], right[name] = getattr(layer, name).grad, whole[name].grad
        if getattr(layer, name).sequence_parallel:
            dist.all_reduce(found[name])
    assert_agree({name: tensor.detach() for name, tensor in found.items() if tensor is not None}, right)
    assert paths() == {"pipelined" if dist.get_world_size() > 1 else "megatron"}


@on_ranks(2)
@norms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trains", ["xwb", "xb"])
def test_the_input_is_the_only_activation_kept(normalization, dtype, trains):
    case = Case("column", k=16, dtype=dtype, trains=trains, group=models.start())
    layer = norm_layer(case, normalization=normalization)
    mc2.enable()
    with saved_tensors() as saved:
        out, _ = layer(case.x)
    large = {tensor.data_ptr() for tensor in saved if tensor.numel() >= case.x.numel()}
    assert large == {case.x.data_ptr()}
    assert not any(torch.is_tensor(value) for value in vars(out.grad_fn).values())


@on_ranks(2)
def test_under_autocast_backward_makes_the_activation_that_forward_had():
    case = Case("column", group=models.start())
    layer, found = norm_layer(case), []
    for recompute in (True, False):
        mc2.enable(all_gather_recomputation=recompute)
        with torch.autocast(device().type, torch.bfloat16):
            out, _ = layer(case.x)
        found.append(torch.autograd.grad(out, [case.x, *layer.parameters()], case.grad.bfloat16()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@on_ranks(2)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt", {}),
        ("llama", {}),
        ("moe", {}),
        ("gpt", {"layernorm_zero_centered_gamma": True}),
        ("gpt", {"sequence_parallel": False}),
        ("llama", {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}),
    ],
)
def test_the_spec_trains_as_megatrons_local_spec(family, options):
    models.start()
    local, ours = both_specs(family, **options)
    expected = renamed(Trainer(local).run(), family)
    mc2.enable()
    assert_agree(Trainer(ours).run(), expected)
    assert mc2.report().fused_calls


@on_ranks(2)
@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_each_layer_saves_two_shards_less_than_the_local_spec(family):
    models.start()
    mc2.enable()

    def saved_bytes(model):
        with saved_tensors() as saved:
            models.token_losses(model, models.tokens())
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}.values())

    local, ours = both_specs(family)
    for layer, same in zip(local.decoder.layers, ours.decoder.layers, strict=True):
        layer.self_attention.core_attention = same.self_attention.core_attention  # its saving is counted elsewhere
    local, ours = saved_bytes(local), saved_bytes(ours)
    shard = models.LENGTH // 2 * models.BATCH * models.HIDDEN * 4
    assert local - ours == 2 * 2 * shard


@pytest.mark.slow
@on_ranks(4)
@pytest.mark.parametrize(("writer", "saved_at", "loaded_at"), [(0, 2, 4), (1, 4, 2)])
def test_a_checkpoint_moves_between_the_specs_and_across_sizes(writer, saved_at, loaded_at, tmp_path):
    def layout(model):
        entries = model.sharded_state_dict(metadata=models.metadata()).values()
        return {entry.key: getattr(entry, "global_shape", None) for entry in entries}

    models.start(saved_at)
    expected = {}
    for family in ("gpt", "llama", "moe"):
        pair = both_specs(family)
        assert layout(pair[0]) == layout(pair[1])
        models.save_checkpoint(pair[writer], tmp_path / family)
        expected[family] = models.token_losses(pair[writer], models.tokens())

    models.start(loaded_at)
    for family, losses in expected.items():
        reader = both_specs(family)[1 - writer]
        for parameter in reader.parameters():
            torch.nn.init.zeros_(parameter)
        models.load_checkpoint(reader, tmp_path / family)
        torch.testing.assert_close(models.token_losses(reader, models.tokens()), losses)


@on_ranks(2)
@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_lora_on_the_spec_is_lora_on_the_local_spec(family, tmp_path):
    models.start()
    mc2.enable()
    local, ours = both_specs(family)
    first = Trainer(mc2.lora.inject(local, rank=3))
    first.run(range(2))
    mc2.lora.save(local, tmp_path)
    mc2.lora.load(ours, tmp_path)
    assert_agree(Trainer(ours).step(2), first.step(2))


@on_ranks(2)
def test_megatrons_spec_option_finds_it_and_no_flag_is_silently_ignored():
    from megatron.core.transformer.spec_utils import import_module

    models.start()
    model = models.build("llama", spec=import_module(("mc2.spec", "gpt_layer_spec")))
    layer = model.decoder.layers[0]
    assert layer.self_attention.linear_qkv.layer_norm_bias is layer.mlp.linear_fc1.layer_norm_bias is None
    assert models.token_losses(model, models.tokens()).isfinite().all()
    for family, options in (("moe", {}), ("gpt", {"qk_layernorm": True})):
        with pytest.raises(ValueError, match=r"would ignore (num_moe_experts|qk_layernorm)\."):
            models.build(family, spec=import_module(("mc2.spec", "gpt_layer_spec")), **options)


@on_ranks(2)
@pytest.mark.parametrize("where", ["normalize", "outside", "matmul"])
def test_a_normalised_input_that_is_changed_in_place_gives_the_right_weight_gradient(where):
    from megatron.core.tensor_parallel import ColumnParallelLinear

    case = Case("column", group=models.start())
    layer = norm_layer(case)
    mc2.enable()
    (once,) = torch.autograd.grad(layer(case.x)[0], case.weight, case.grad)
    if where == "normalize":
        layer.normalize = lambda x, normalize=layer.normalize: normalize(x).mul_(2)
    elif where == "matmul":
        change = lambda self, input, **rest: ColumnParallelLinear._forward_impl.fget(self)(input=input.mul_(2), **rest)  # noqa: E731
        fixed = property(
            lambda self: functools.partial(change, self), lambda self, f: vars(self).update(_forward_impl=f)
        )
        layer.__class__ = type("Doubling", (type(layer),), {"_forward_impl": fixed})
    out = ColumnParallelLinear.forward(layer, layer.normalize(case.x).mul_(2)) if where == "outside" else layer(case.x)
    torch.testing.assert_close(torch.autograd.grad(out[0], case.weight, case.grad)[0], 2 * once)


@on_ranks(2)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_adapted_layer_normalises_once_and_keeps_no_normalised_activation(dropout):
    case = Case("column", k=16, trains="x", group=models.start())
    layer = mc2.lora.inject(norm_layer(case), rank=2, dropout=dropout, targets="*")
    torch.nn.init.ones_(layer.lora_B)
    mc2.enable()

    def gradients(out):
        return torch.autograd.grad(out, [case.x, layer.lora_A, layer.lora_B], case.grad)

    torch.manual_seed(0)
    with saved_tensors() as saved, mock.patch.object(F, "layer_norm", wraps=F.layer_norm) as norm:
        out, _ = layer(case.x)
    assert norm.call_count == 1
    assert {t.data_ptr() for t in saved if t.nbytes >= case.x.nbytes} == {case.x.data_ptr()}
    layer.normalize = lambda x, normalize=layer.normalize: normalize(x)  # which makes it keep the activation
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(out), gradients(layer(case.x)[0]))


@on_ranks(2)
def test_mindspeeds_recompute_norm_is_refused():
    from mc2.spec import LayerNormColumnParallelLinear

    models.start()
    config = models.config()
    config.recompute_norm = True
    with pytest.raises(ValueError, match="Drop --recompute-norm"):
        LayerNormColumnParallelLinear(8, 8, config=config, init_method=config.init_method)

"""The host for MindSpeed's TransformerEngine classes, and MindSpeed-LLM's --lora-fusion, on stand-ins."""

import contextlib
import functools
import importlib
import itertools
import sys
from unittest import mock

import pytest
import torch
from torch.nn import Identity

import mc2
from mc2.core.log import logger
from mc2.lora.injection import adapters_of
from tests.support import fake_mindspeed, fake_npu, models, strict_transport
from tests.support.adapters import adapted, adapted_layer, seeded
from tests.support.fake_mindspeed import classes, default_spec, installed
from tests.support.layers import assert_as_stock, layer_of, outcome
from tests.support.pool import device, on_ranks
from tests.support.timeline import exposed, timeline
from tests.support.unsharded import Case, integers, paths, within_limits

pytestmark = pytest.mark.megatron
KINDS = ("column", "row", "norm")
close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-4)


def their_layer(kind, sequence_parallel=True, trains="xwb", **options):
    """A layer and its input."""
    case = Case("row" if kind == "row" else "column", trains=trains, group=models.start())
    (n, k), world = case.weight.shape, case.group.size()
    sizes, own = ((k * world, n), {"input_is_parallel": True}) if kind == "row" else ((k, n * world), {})
    config = models.config(sequence_parallel=sequence_parallel and world > 1)
    layer = classes()[kind](*sizes, config=config, init_method=torch.nn.init.zeros_, bias=True, **own, **options)
    layer.weight, layer.bias = case.weight, case.bias
    return layer.to(device()), case.x


def adapt(layer):
    mc2.lora.inject(layer, rank=2, targets="*").lora_B.data.fill_(0.5)
    return layer


@on_ranks(2)
@installed()
def test_each_class_gives_its_own_results_and_only_the_calls_that_gain_are_fused():
    for kind, split, trains, skips in itertools.product(KINDS, (True, False), ("xwb", "xb"), (True, False)):
        layer, x = their_layer(kind, split, trains, skip_bias_add=skips)
        mc2.disable()
        expected = outcome(layer, x)
        mc2.enable()
        mc2.report(reset=True)
        close(outcome(layer, x), expected)
        already_hidden = kind != "row" and not split and "w" in trains
        drops_bias = kind == "column" and split and not skips
        assert paths() == {"megatron" if already_hidden or drops_bias else "pipelined"}, (kind, split, trains, skips)


@on_ranks(2)
@installed()
def test_classes_imported_after_enable_are_fused_until_disable():
    mc2.enable()
    layers = [their_layer(kind, skip_bias_add=True) for kind in KINDS]
    for layer, _ in layers:  # NVIDIA's classes read these two, and MindSpeed's do not
        layer.config.tp_comm_overlap = layer.config.delay_wgrad_compute = True
    for switch, fused in ((mc2.enable, 6), (mc2.disable, 0), (mc2.enable, 6)):
        switch()
        for layer, x in layers:
            outcome(layer, x)
        assert mc2.report(reset=True).fused_calls == fused
    mc2.disable()
    assert not any(hasattr(cls.forward, "__wrapped__") for cls in classes().values())


@on_ranks(2)
@installed()
def test_a_given_weight_an_expert_and_a_replaced_forward_are_respected():
    layer, x = their_layer("column", skip_bias_add=True)
    assert_as_stock(layer, x, fused=True, weight=(2 * layer.weight).detach().requires_grad_())
    with pytest.raises(ValueError, match="takes no other weight"):
        mc2.quantize(layer.requires_grad_(False))(x, weight=layer.weight.float())
    for kind in ("column", "row"):
        mc2.report(reset=True)
        assert_as_stock(*their_layer(kind, is_expert=True), fused=False)
        assert "its MoE layer" in mc2.report().summary
    mc2.disable()
    mc2.report(reset=True)
    row, stock = classes()["row"], classes()["row"].forward
    with mock.patch.object(row, "forward", functools.wraps(stock)(lambda layer, x: stock(layer, 2 * x))):
        assert_as_stock(*their_layer("row"), fused=False)
        mc2.disable()
    assert "another package has replaced" in mc2.report().summary


@on_ranks(2)
@installed()
def test_mindspeeds_own_features_keep_their_calls_and_an_adapter_still_sees_the_norm():
    features = {"fp8": "--fp8-format", "use_ascend_mc2": "--use-ascend-mc2", None: "fp8_autocast"}
    mc2.enable()
    for kind, (option, flag), prepare in itertools.product(KINDS, features.items(), (lambda layer: layer, adapt)):
        layer, x = their_layer(kind, skip_bias_add=True)
        expected = outcome(prepare(layer), x)
        setattr(layer.config, option, True) if option else setattr(layer.fp8_meta, "is_fp8_enable", lambda: True)
        mc2.report(reset=True)
        close(outcome(layer, x), expected)
        assert mc2.report().fused_calls == 0
        assert f"{flag} is in use, which mc2 leaves to MindSpeed" in str(mc2.report())
        with pytest.raises(ValueError, match=f"cannot run under MindSpeed's {flag}"):
            mc2.quantize(layer.requires_grad_(False))(x)


@on_ranks(2)
@installed()
def test_under_ms_swifts_wrappers_a_norm_linear_is_fused_once_and_with_no_warning():
    home = {"__name__": "swift.model.npu_patch.mindspeed"}
    for enabled_first, trains in itertools.product((True, False), ("xwb", "x")):
        mc2.enable() if enabled_first else mc2.disable()
        layer, x = their_layer("norm", trains=trains)
        bound = vars(layer)["_linear_forward_impl"]
        wrapper = eval("lambda **options: bound(**options)", home | {"bound": bound})
        layer._linear_forward_impl = functools.wraps(bound)(wrapper)
        mc2.report(reset=True)
        assert_as_stock(layer, x, fused=True)
    with mock.patch.object(logger, "handle") as handle:
        torch.nn.Module().linear_qkv = type("LoraParallelLinear", (torch.nn.Sequential,), {"config": None})(layer)
    handle.assert_not_called()


@on_ranks(2)
@installed()
def test_a_shared_expert_whose_collectives_are_swapped_keeps_its_call_and_takes_no_part():
    swapped = mock.Mock(__module__="mindspeed.core.transformer.moe.moe_feature.fb_overlap.modules.shared_experts")
    layer, x = their_layer("column", skip_bias_add=True)
    megatrons = layer_of(Case("column", group=models.start())).to(device())
    with mock.patch.object(torch.distributed, "_all_gather_base", swapped):
        assert_as_stock(layer, x, fused=False)
        assert "--moe-fb-overlap" in mc2.report().summary
        for with_part in (adapt(layer), mc2.quantize(megatrons.requires_grad_(False))):
            with pytest.raises(ValueError, match="Drop --moe-fb-overlap"):
                with_part(x)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("bits", [None, "int8"])
@installed()
def test_the_default_spec_with_adapters_equals_megatrons_layers_and_keeps_its_keys(bits, tmp_path):
    from mc2.spec import get_gpt_layer_spec

    models.start()
    ours, theirs = (adapted("llama", spec=spec) for spec in (get_gpt_layer_spec(), default_spec()))
    base = models.build("llama", spec=default_spec()).state_dict().keys()
    assert len(adapters_of(theirs)) == 8
    assert {key for key in theirs.state_dict() if ".lora_" not in key} == base
    ours.load_state_dict(theirs.state_dict(), strict=False)
    if bits:
        mc2.quantize([ours, theirs], bits)
    expected = models.gradients(ours, models.tokens())
    models.assert_agree(models.gradients(theirs, models.tokens()), expected, 1e-4)
    mc2.enable()
    mc2.report(reset=True)
    with strict_transport.on("cuda"):
        models.assert_agree(models.gradients(theirs, models.tokens()), expected, 1e-4)
    assert paths() == {"pipelined"}

    models.save_checkpoint(theirs, tmp_path)
    fresh = mc2.lora.inject(models.build("llama", seed=1, spec=default_spec()), rank=3, alpha=6)
    models.load_checkpoint(mc2.quantize(fresh, bits) if bits else fresh, tmp_path)
    models.assert_agree(models.gradients(fresh, models.tokens()), expected, 1e-4)


@on_ranks(2)
@installed()
def test_the_adapter_of_a_subclass_that_multiplies_by_itself_sees_the_norm():
    class ByItself(classes()["norm"]):
        def forward(self, inp):
            return sys.modules[fake_mindspeed.LINEARS].column(self, self._layernorm(inp), self.weight), self.bias

    (plain, x), (layer, _) = (their_layer("norm", skip_bias_add=True) for _ in range(2))
    layer.__class__ = ByItself
    close(outcome(adapt(layer), x), outcome(adapt(plain), x))


@on_ranks(2)
@installed()
def test_a_frozen_norm_linear_does_not_look_for_its_main_grad():
    layer, x = their_layer("norm")
    expected = outcome(adapt(layer), x)
    layer, x = their_layer("norm")
    layer.gradient_accumulation_fusion = True
    close(outcome(adapt(layer), x), expected)


@on_ranks(2)
@pytest.mark.parametrize("option", ["recompute_norm", "recompute_activation_function"])
@installed()
def test_mindspeeds_recompute_gets_an_input_that_needs_a_gradient(option):
    """It keeps its inputs through autograd, which saves nothing for a frozen region."""
    models.start()
    model, needed = adapted(spec=default_spec()), []
    first = model.decoder.layers[0].self_attention.linear_qkv
    first.register_forward_pre_hook(lambda _, inputs: needed.append(inputs[0].requires_grad))
    for is_on in (False, True):
        setattr(model.config, option, is_on)
        models.token_losses(model, models.tokens())
    assert needed == [False, True]


@on_ranks(2)
@installed()
def test_an_unknown_release_is_not_told_to_change_its_spec():
    models.start()
    model = models.build(spec=default_spec())
    for layer in model.decoder.layers:
        layer.self_attention.linear_qkv, layer.self_attention.linear_proj, layer.mlp = (Identity() for _ in range(3))
    with pytest.raises(ValueError, match="use one of those releases, or upgrade mc2"):
        mc2.lora.inject(model)


def lora_fusion(kind, layer, x):
    """The results and the gradients of one call, with the same factors each time."""
    (n, k), name = layer.weight.shape, f"{kind}_cc_lora_parallel_linear_forward"
    x, a, b = (leaf.detach().to(x).requires_grad_() for leaf in (x, seeded("a", (3, k)), seeded("b", (n, 3))))
    out, bias = getattr(importlib.import_module(fake_mindspeed.LORA_FUSION), name)(x, layer, a, b, 2.0)
    leaves = [x, a, b, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return out, bias, torch.autograd.grad(out, leaves, integers(*out.shape).to(out), allow_unused=True)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", ["column", "row"])
@installed()
def test_lora_fusion_is_fused_with_its_own_gradients(kind):
    mc2.enable(chunks=2)
    assert fake_mindspeed.LORA_FUSION not in sys.modules  # MindSpeed-LLM imports it while it builds the model
    for split, skips, is_expert, trains in itertools.product((True, False), (True, False), (False, True), ("", "wb")):
        case = Case(kind, trains=trains, group=models.start())
        layer = layer_of(case, {"sequence_parallel": split}, skip_bias_add=skips, is_expert=is_expert)
        mc2.enable()
        mc2.report(reset=True)
        with contextlib.nullcontext() if is_expert else strict_transport.on("cuda"):
            fused = lora_fusion(kind, layer, case.x)
        mc2.disable()
        close(fused, lora_fusion(kind, layer, case.x))
        assert mc2.report().fused_calls == (0 if is_expert else 1 + split)
        assert not is_expert or "its MoE layer" in mc2.report().summary

    mc2.enable()
    with timeline() as events:
        lora_fusion(kind, layer_of(case), case.x)
    assert "send0" in events
    assert exposed(events) == []
    with pytest.raises(ValueError, match="both mc2's LoRA and another package's"):
        lora_fusion(kind, adapted_layer(case)[0].layer, case.x)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", ["column", "row"])
@installed()
def test_lora_fusions_own_transfers_run_beside_the_operators(kind):
    case = within_limits(kind, trains="", group=models.start())
    expected = lora_fusion(kind, layer := layer_of(case), case.x)
    mc2.enable()
    with fake_npu.installed() as fake:
        found = lora_fusion(kind, layer, case.x)
    assert fake.transfers_beside == [1, 1]
    for mine, theirs in zip((found[0], *found[2]), (expected[0], *expected[2]), strict=True):
        assert (mine - theirs).norm() < 0.01 * theirs.norm()


@on_ranks(2)
@pytest.mark.parametrize("kind", ["column", "row"])
@installed()
def test_lora_fusion_never_multiplies_by_a_quantized_weights_raw_values(kind):
    case = Case(kind, trains="", group=models.start())
    expected = lora_fusion(kind, layer := layer_of(case), case.x)
    mc2.quantize(layer)
    for switch in (mc2.disable, mc2.enable, mc2.disable):
        switch()
        close(lora_fusion(kind, layer, case.x), expected)

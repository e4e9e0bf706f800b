"""TransformerEngine's grouped experts. The right values are its own, and with add-ons those of sequential experts."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.core.config import set_overlap
from mc2.core.log import logger
from mc2.layers.hosts import facts
from mc2.layers.model_layers import parallel_linears, shard_of
from tests.support import adapters, engine, models, moe
from tests.support.engine import on_engine_ranks
from tests.support.models import Trainer, assert_agree
from tests.support.pool import device

STAGED = {"schedule": "collective", "chunks": 3}
WHOLE_EXPERTS, SPLIT_EXPERTS = {"tp": 1, "ep": 2}, {"tp": 2}


@torch.no_grad()
def build(is_grouped=True, **options):
    """Its weights depend on neither the kind of experts nor the layout."""
    model = engine.build("moe", **{**moe.OPTIONS, "num_layers": 1, "moe_grouped_gemm": is_grouped, **options})
    assert type(moe.layer_of(model).experts).__name__ == ("TEGroupedMLP" if is_grouped else "SequentialMLP")
    for linear in parallel_linears(model, with_grouped=True):
        whole = adapters.seeded(linear.name, (facts(linear.layer).output_size, facts(linear.layer).input_size))
        linear.layer.weight.copy_(shard_of(whole, int(not linear.is_column), linear))
    router = moe.layer_of(model).router.weight
    router.copy_(adapters.seeded("router", router.shape))
    return model


def adapted(is_grouped=True, targets=None, bits=None, **options):
    model = adapters.adapt(build(is_grouped, **options), targets=targets)
    return mc2.quantize(model, bits) if bits else model


@torch.no_grad()
def losses(model):
    return {"losses": models.token_losses(model, models.tokens())}


def of_the_experts():
    return [entry for entry in mc2.report(reset=True) if entry.layer == "experts"]


def assert_as_the_engine(layer, x, plans=({}, STAGED, {"schedule": "chunked", "chunks": 8}), tolerance=1e-5):
    mc2.disable()
    theirs = moe.results(layer, x)
    mc2.enable(check=1)
    for plan in plans:
        with mc2.turbo_config.override(**plan):
            assert_agree(moe.results(layer, x), theirs, tolerance)
        entries = of_the_experts()
        assert entries and all(entry.backend != "megatron" for entry in entries), entries
    return entries


@on_engine_ranks(2)
def test_any_routing_gives_the_engines_results_with_the_transfers_hidden():
    models.start(**WHOLE_EXPERTS)
    layer = moe.layer_of(build())
    assert all(entry.overlapped for entry in assert_as_the_engine(layer, moe.tokens(layer, 40), [STAGED]))
    # Every token to rank 0, so that rank 1 receives nothing; every token to the last expert of each rank.
    for favoured in ((0, 1), (3, 7)):
        moe.favour(layer := moe.layer_of(build()), favoured)
        assert_as_the_engine(layer, moe.tokens(layer, length=(1, 13)[dist.get_rank()]))


@on_engine_ranks(2)
def test_options_that_change_the_experts():
    models.start(**WHOLE_EXPERTS)
    for options in (
        {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]},
        {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
        {"gated_linear_unit": False, "moe_shared_expert_overlap": True},
        {"bias_activation_fusion": True},
        {"dtype": torch.bfloat16},  # on an NPU, its grouped matmul
    ):
        layer = moe.layer_of(build(**options))
        assert_as_the_engine(layer, moe.tokens(layer), [STAGED], 2e-2 if "dtype" in options else 1e-5)


@on_engine_ranks(2)
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("layout", [WHOLE_EXPERTS, SPLIT_EXPERTS], ids=["whole", "split"])
def test_it_trains_as_the_engine_whoever_takes_each_micro_batch(layout, accumulates):
    models.start(**layout)
    theirs, ours = engine.twins(build, gradient_accumulation_fusion=accumulates)
    for model in (theirs, ours):
        moe.favour(moe.layer_of(model), (5,))
    arms = iter([True, False, False, True, True, True])
    ours.register_forward_pre_hook(lambda *_: set_overlap(next(arms)))
    expected = Trainer(theirs, overlap=True).run(range(3))
    mc2.enable(**STAGED)
    with mock.patch.object(logger, "handle") as handle:
        assert_agree(Trainer(ours, overlap=True).run(range(3)), expected, 2e-5)
    assert not any("not fused" in call.args[0].getMessage() for call in handle.call_args_list)
    assert layout == SPLIT_EXPERTS or any(entry.overlapped for entry in of_the_experts())


@on_engine_ranks(2)
@pytest.mark.parametrize(
    ("layout", "targets", "bits"),
    [
        (WHOLE_EXPERTS, None, None),
        (WHOLE_EXPERTS, ["linear_proj", "5.linear_fc2"], "int8"),
        (SPLIT_EXPERTS, None, "fp8"),
    ],
)
def test_lora_and_eight_bits_are_those_on_sequential_experts_whoever_dispatches(layout, targets, bits):
    models.start(**layout)
    sequential, grouped = (adapted(is_grouped, targets, bits) for is_grouped in (False, True))
    for switch in (mc2.disable, lambda: mc2.enable(**STAGED)):
        switch()
        expected = models.gradients(sequential, models.tokens())
        assert any("local_experts" in name for name in expected) or (targets and dist.get_rank() == 0)
        assert_agree(models.gradients(grouped, models.tokens()), expected)


@on_engine_ranks(2)
def test_fp8_training_casts_them():
    models.start(**WHOLE_EXPERTS)
    sequential, grouped = (moe.layer_of(build(is_grouped)) for is_grouped in (False, True))
    full = moe.results(grouped, x := moe.tokens(grouped))
    mc2.enable(precision="fp8")
    with mock.patch("mc2.backends.scaled.require_fp8"):  # the fake NPU is an Atlas A2
        found, expected = moe.results(grouped, x), moe.results(sequential, x)
    assert_agree(
        {name: found[name] for name in ("output", "input")}, {name: expected[name] for name in ("output", "input")}, 0.1
    )
    assert 1e-2 < models.relative_error(found[name := "experts.linear_fc1.weight0"], full[name]) < 0.2


@on_engine_ranks(2)
@pytest.mark.parametrize("bits", [None, "int8"])
def test_checkpoints_and_adapters_move_between_kinds_of_experts_and_layouts(bits, tmp_path):
    models.start(**WHOLE_EXPERTS)
    mc2.enable()
    Trainer(writer := adapted(bits=bits)).step(0)
    models.save_checkpoint(writer, tmp_path / "checkpoint")
    mc2.lora.save(writer, tmp_path / "adapter")
    trained = losses(writer)
    for is_grouped, layout in ((True, WHOLE_EXPERTS), (False, WHOLE_EXPERTS), (True, SPLIT_EXPERTS)):
        models.start(**layout)
        models.load_checkpoint(reader := adapted(is_grouped, bits=bits, seed=1), tmp_path / "checkpoint")
        assert_agree(losses(reader), trained, 1e-2 if bits and layout is SPLIT_EXPERTS else 1e-5)

    models.start(**WHOLE_EXPERTS)
    again, plain = mc2.lora.load(build(), tmp_path / "adapter"), build(seed=1)
    if bits:
        assert_agree(losses(mc2.quantize(again, bits)), trained)
    else:
        plain.load_state_dict(mc2.lora.merge(again).state_dict())
        mc2.disable()
        assert_agree(losses(plain), trained)


@on_engine_ranks(2)
def test_quantizing_frees_the_wide_weights():
    models.start(**WHOLE_EXPERTS)
    layer = moe.layer_of(build()).requires_grad_(False)
    layer(moe.tokens(layer))
    weights = [weakref.ref(weight.untyped_storage()) for weight in layer.experts.parameters()]
    mc2.quantize(layer)
    gc.collect()
    assert [weight() for weight in weights] == [None] * 8
    assert {weight.dtype for weight in layer.experts.parameters()} == {torch.int8}


@on_engine_ranks(2)
def test_what_mc2_cannot_honour_stays_with_the_engine_and_the_report_says_why():
    from transformer_engine.pytorch.module.grouped_linear import _GroupedLinear

    models.start(**WHOLE_EXPERTS)
    plain = moe.layer_of(build())
    x, apply, fc1 = moe.tokens(plain), _GroupedLinear.apply, plain.experts.linear_fc1
    mc2.enable()
    for reason, context in (
        ("CPU offloading", mock.patch.object(plain.config, "cpu_offloading", True)),
        ("op-fuser", mock.patch.object(plain.config, "use_transformer_engine_op_fuser", True, create=True)),
        ("a bias", mock.patch.object(fc1, "use_bias", True)),
        ("autocast", torch.autocast(device().type, torch.bfloat16)),
        ("FSDP", mock.patch.object(fc1.weight0, "overwrite_main_grad", True, create=True)),
        (f"{__name__} has changed", mock.patch.object(_GroupedLinear, "apply", lambda *args: apply(*args))),
    ):
        with context:
            plain(x)
        entries = of_the_experts()
        assert entries and all(entry.backend == "megatron" and reason in entry.exposed_because for entry in entries), (
            reason
        )

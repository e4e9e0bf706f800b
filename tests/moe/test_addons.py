"""LoRA and eight-bit weights on grouped experts, against the same on sequential ones."""

import functools
import gc
import weakref

import pytest
import torch

import mc2
from mc2.layers.model_layers import parallel_linears, shard_of
from mc2.lora.injection import adapters_of
from tests.support import adapters, models, moe, strict_transport
from tests.support.models import Trainer, assert_agree
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron
GROUPED = moe.KINDS[1:]
build = functools.partial(moe.build, moe_shared_expert_intermediate_size=16)


@torch.no_grad()
def base(kind, **options):
    """Its weights depend on neither the kind of experts nor the layout."""
    model = adapters.same_base_everywhere(build(kind, **options))
    for linear in parallel_linears(model, with_grouped=True):
        if linear.layer.is_expert:
            whole = adapters.seeded(linear.name, (linear.layer.output_size, linear.layer.input_size))
            linear.layer.weight.copy_(shard_of(whole, int(not linear.is_column), linear))
    for parameter in model.embedding.word_embeddings.parameters():
        first, end = (getattr(model.embedding.word_embeddings, f"vocab_{side}_index") for side in ("start", "end"))
        parameter.copy_(adapters.seeded("words", (models.VOCABULARY, models.HIDDEN))[first:end])
    return model


def adapted(kind, targets=None, bits=None, **options):
    model = mc2.lora.inject(base(kind, **options), rank=3, alpha=6, targets=targets)
    for linear, _ in adapters_of(model):
        shapes = {"lora_A": (3, linear.layer.input_size), "lora_B": (linear.layer.output_size, 3)}
        adapters.fill(linear, {name: adapters.seeded(linear.name + name, shape) for name, shape in shapes.items()})
    return mc2.quantize(model, bits) if bits else model


@torch.no_grad()
def losses(model):
    return {"losses": models.token_losses(model, models.tokens())}


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize(("targets", "bits"), [(None, None), (["linear_proj", "5.linear_fc2"], "int8")])
def test_the_gradients_are_those_of_sequential_experts_whoever_dispatches(kind, targets, bits):
    models.start(tp=1, ep=2)
    sequential, grouped = adapted("sequential", targets, bits), adapted(kind, targets, bits)
    for favoured in ((), (0, 5), (0, 1)):
        for model in (sequential, grouped):
            moe.favour(moe.layer_of(model), favoured)
        mc2.disable()
        expected = models.gradients(sequential, models.tokens())
        assert_agree(models.gradients(grouped, models.tokens()), expected)
        mc2.enable(schedule="collective", chunks=3)
        with strict_transport.installed():
            assert_agree(models.gradients(grouped, models.tokens()), expected)


@on_ranks(4, cpu_only=True)
def test_qlora_trains_alike_with_expert_tensor_parallelism_and_resumes_in_another_layout(tmp_path):
    models.start(tp=2, ep=2, etp=2)
    mc2.enable(schedule="collective", chunks=2)
    expected = Trainer(adapted("sequential", bits="fp8"), overlap=True).run(range(2))
    assert_agree(Trainer(model := adapted("grouped", bits="fp8"), overlap=True).run(range(2)), expected)
    models.save_checkpoint(model, tmp_path / "checkpoint")
    mc2.lora.save(model, tmp_path / "adapter")
    with mc2.turbo_config.override(backend="reference"):
        trained = losses(model)

    models.start(tp=2, ep=4)
    resumed = mc2.quantize(mc2.lora.inject(build("te"), rank=3, alpha=6), "fp8")
    models.load_checkpoint(resumed, tmp_path / "checkpoint")
    assert_agree(losses(resumed), trained)
    for kind in ("sequential", "te-stacked"):
        assert_agree(losses(mc2.quantize(mc2.lora.load(base(kind), tmp_path / "adapter"), "fp8")), trained)


@on_ranks(4, cpu_only=True)
def test_the_adapters_are_gathered_when_megatron_overlaps_the_parameter_gather():
    models.start(tp=1, ep=2)
    mc2.enable()
    early, late = (
        Trainer(adapted("grouped"), overlap=True, distributed_optimizer=True, late_gather=late).run(range(3))
        for late in (False, True)
    )
    assert_agree(late, early, tolerance=0)


@on_ranks(2, cpu_only=True)
def test_the_base_keeps_its_names_and_checkpoints_and_takes_a_merge(tmp_path):
    models.start(tp=1, ep=2)
    plain, model = base("grouped"), adapted("grouped")
    expected = losses(model)
    assert {name for name in model.state_dict() if "lora_" not in name} == plain.state_dict().keys()
    models.save_checkpoint(model, tmp_path)
    for kind in ("grouped", "sequential"):
        models.load_checkpoint(resumed := mc2.lora.inject(build(kind), rank=3, alpha=6), tmp_path)
        assert_agree(losses(resumed), expected)
    plain.load_state_dict(mc2.lora.merge(model).state_dict())
    assert_agree(losses(plain), expected)
    assert_agree(losses(model), expected)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", GROUPED)
def test_quantizing_frees_the_wide_weights_and_refuses_a_wide_checkpoint(kind):
    models.start(tp=1, ep=2)
    layer = moe.layer_of(base(kind)).requires_grad_(False)
    full = {name: value.clone() for name, value in layer.state_dict().items() if value is not None}
    storages = [weakref.ref(weight.untyped_storage()) for weight in layer.experts.parameters()]
    mc2.quantize(layer)
    gc.collect()
    assert [storage() for storage in storages] == [None] * len(storages)
    assert {weight.dtype for weight in layer.experts.parameters()} == {torch.int8}
    with pytest.raises(ValueError, match=r"full precision in the checkpoint.*--no-mc2-grouped-experts"):
        layer.load_state_dict(full, strict=False)


@on_ranks(2, cpu_only=True)
def test_what_was_stored_while_grouped_experts_were_skipped_still_opens(tmp_path):
    models.start(tp=1, ep=2)
    mc2.enable()
    with mc2.turbo_config.override(grouped_experts=False):
        mc2.lora.save(model := adapted("grouped"), tmp_path / "adapter")
        assert not any(".experts." in linear.name for linear, _ in adapters_of(model))
        expected = losses(model)
        models.save_checkpoint(model := mc2.quantize(base("grouped").requires_grad_(False)), tmp_path / "int8")
    for target in (base("grouped"), adapted("grouped")):
        assert_agree(losses(mc2.lora.load(target, tmp_path / "adapter")), expected)

    with pytest.raises(ValueError, match=r"experts in .* are in full precision.*grouped_experts=False"):
        models.load_checkpoint(mc2.quantize(build("grouped").requires_grad_(False)), tmp_path / "int8")
    with mc2.turbo_config.override(grouped_experts=False):
        models.load_checkpoint(opened := mc2.quantize(build("grouped").requires_grad_(False)), tmp_path / "int8")
    assert_agree(losses(opened), losses(model), tolerance=0)
    assert_agree(losses(mc2.quantize(opened)), losses(mc2.quantize(base("sequential").requires_grad_(False))))

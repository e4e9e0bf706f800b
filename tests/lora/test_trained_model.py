"""The base and the adapter file give the trained model, whatever training changed and whatever holds copies of it."""

from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import mc2
from mc2.core.log import logger
from mc2.lora.injection import adapters_of
from tests.support import models
from tests.support.adapters import adapted, same_base_everywhere
from tests.support.models import Trainer, assert_agree
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron


def base(family="gpt", **options):
    return same_base_everywhere(models.build(family, **options))


def factors(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters() if "lora_" in name}


def losses(model):
    return models.token_losses(model.eval(), models.tokens()).detach()


def unfreeze(model, *parts):
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= any(part in name for part in parts)
    return model


@on_ranks(2)
@pytest.mark.parametrize("distributed_optimizer", [False, True])
def test_an_adapter_loaded_under_a_live_optimizer_survives_its_step(distributed_optimizer, tmp_path):
    models.start(tp=1)
    source = adapted(dtype=torch.bfloat16).bfloat16()
    mc2.lora.save(source, tmp_path)
    model = mc2.lora.inject(base(dtype=torch.bfloat16), rank=3).bfloat16()
    sharded = dict.fromkeys(("overlap", "distributed_optimizer", "late_gather"), distributed_optimizer)
    trainer = Trainer(model, lr=1e-6, **sharded)
    trainer.step(0)
    mc2.lora.load(model, tmp_path)
    trainer.step(1)
    losses(trainer.ddp)
    assert_agree(factors(model), factors(source), 1e-3)


@on_ranks(2)
def test_saving_and_merging_wait_for_an_overlapped_parameter_gather(tmp_path):
    models.start(tp=1)
    found = {}
    for late in (False, True):
        model = adapted()
        trainer = Trainer(model, overlap=True, distributed_optimizer=True, late_gather=late, lr=0.1)
        found[late] = {}
        for seed, given in enumerate([model, [trainer.ddp]]):
            trainer.step(seed)
            mc2.lora.save(given, tmp_path)
            saved = safetensors.torch.load_file(tmp_path / "adapter.safetensors")
            found[late] |= {f"{seed}: {key}": tensor.clone() for key, tensor in saved.items()}
        trainer.step(2)
        found[late] |= dict(mc2.lora.merge(model).named_parameters())
    assert_agree(found[True], found[False], 0)


@on_ranks(2)
@pytest.mark.parametrize(
    ("family", "options", "parts"),
    [
        ("gpt", {"gated_linear_unit": True}, ("norm", "bias", "embedding", "0.mlp.linear_fc1", "linear_proj")),
        ("moe", {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}, ("router", "fc2")),
    ],
)
def test_whatever_else_was_trained_is_in_the_file(family, options, parts, tmp_path):
    models.start(tp=2, ep=2 if family == "moe" else 1)
    model = unfreeze(adapted(family, **options), *parts)
    Trainer(model, lr=0.1).run(range(2))
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):  # as many steps would leave it
            buffer += torch.arange(4, device=buffer.device) / 10
    expected = losses(model)
    mc2.lora.save(model.requires_grad_(False), tmp_path / "first")

    models.start(tp=1)
    model = mc2.lora.load(base(family, **options), tmp_path / "first")
    torch.testing.assert_close(losses(model), expected)
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == any(part in name for part in (*parts, "lora_"))
    mc2.lora.save(model.requires_grad_(False), tmp_path / "second")
    torch.testing.assert_close(losses(mc2.lora.load(base(family, **options), tmp_path / "second")), expected)

    mc2.lora.save(adapted(family, **options), tmp_path / "plain")
    with pytest.raises(ValueError, match="came from another adapter"):
        mc2.lora.load(model, tmp_path / "plain")
    with pytest.raises(ValueError, match="Load, then quantize"):
        mc2.lora.load(mc2.quantize(base(family, **options).requires_grad_(False)), tmp_path / "first")


@on_ranks(2)
def test_a_trained_embedding_reaches_its_tied_copy_on_the_last_stage_under_another_padding(tmp_path):
    models.start(tp=2)
    source = unfreeze(adapted(), "word_embeddings")
    source.embedding.word_embeddings.weight.data.fill_(dist.get_rank() + 1)
    mc2.lora.save(source, tmp_path)
    models.start(tp=1, pp=2)
    with mock.patch.object(models, "VOCABULARY", 96):
        model = mc2.lora.load(base(tied=True), tmp_path)
    assert model.shared_embedding_or_output_weight()[:, 0].tolist() == [1] * 32 + [2] * 32 + [0] * 32


@on_ranks(2)
def test_what_differs_between_ranks_is_never_lost_in_silence(tmp_path):
    models.start()
    model = adapted("prompt")
    model.prompt.requires_grad_().data += dist.get_rank()
    model.decoder.layers[1].mlp.linear_fc1.lora_A.data += dist.get_rank()
    with mock.patch.object(logger, "warning") as warning:
        mc2.lora.save(model, tmp_path)
    if dist.get_rank() == 0:
        drifted, left_out = (call.args[0] % call.args[1:] for call in warning.call_args_list)
        assert drifted.startswith("decoder.layers.1.mlp.linear_fc1.lora_A was trained and differs between ranks")
        assert "prompt was trained and differs between ranks, so it is NOT in the adapter file" in left_out


@on_ranks(2)
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.bfloat16, None), (torch.float32, "int8")])
def test_an_adapter_is_not_loaded_into_a_base_that_has_it_merged(dtype, bits, tmp_path):
    def stored(model):
        return mc2.quantize(model.requires_grad_(False), bits) if bits else model.to(dtype)

    models.start()
    model = adapted()
    for linear, _ in adapters_of(model):
        linear.layer.lora_B.data /= 100  # a third of a percent of the weight, and less than int8's rounding
    mc2.lora.save(model, tmp_path)
    assert adapters_of(mc2.lora.load(stored(base()), tmp_path))
    fresh = base()
    fresh.load_state_dict(mc2.lora.merge(model).state_dict())
    with pytest.raises(ValueError, match="already merged"):
        mc2.lora.load(stored(fresh), tmp_path)

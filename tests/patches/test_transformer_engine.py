"""Whole models of Megatron's default spec, with each of mc2's features. The right values are TransformerEngine's."""

import contextlib
import inspect
import io
import json
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.core import places, state, witness
from mc2.core.config import set_overlap
from mc2.core.log import logger
from mc2.hf import filling
from mc2.hf.checkpoint import Checkpoint
from mc2.layers.model_layers import parallel_linears
from tests.support import engine, hf_models, models
from tests.support.adapters import adapt
from tests.support.engine import on_engine_ranks
from tests.support.models import Trainer, assert_agree
from tests.support.pool import device
from tests.support.real_jobs import ON_THE_ENGINE, Script, rewind
from tests.support.specs import RENAMED

SLOTS = {"linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"}
ACCUMULATING = {"gradient_accumulation_fusion": True}
RECOMPUTING = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def fused_layers():
    return {entry.layer for entry in mc2.report() if entry.backend in ("pipelined", "ascend")}


def assert_all_fused():
    assert fused_layers() >= SLOTS and "bypassed" not in mc2.report().summary
    assert not any(entry.backend == "megatron" and entry.layer in SLOTS for entry in mc2.report())


def of_mc2s_spec(model):
    """The same model on Megatron's own linears and attention."""
    from mc2.spec import get_gpt_layer_spec

    other = models.build(model.family, seed=1, spec=get_gpt_layer_spec(normalization=model.config.normalization))
    assert not other.load_state_dict(dict(model.named_parameters()), strict=False).unexpected_keys
    return other


@on_engine_ranks(2)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt", {**ACCUMULATING, "layernorm_zero_centered_gamma": True}),
        ("llama", {**ACCUMULATING, **RECOMPUTING}),
        ("llama", {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "layernorm", "mlp"]}),
    ],
)
def test_it_trains_as_the_engine_does(family, options):
    models.start()
    theirs, ours = engine.twins(engine.build, family, **options)
    expected = Trainer(theirs, overlap=True).run(range(2))
    mc2.enable(check=1)
    assert_agree(Trainer(ours, overlap=True).run(range(2)), expected, 2e-5)
    assert_all_fused()


@on_engine_ranks(2)
@pytest.mark.parametrize(("family", "layout"), [("moe-overlap", {}), ("moe", {"tp": 1, "ep": 2})])
def test_sequential_and_shared_experts(family, layout):
    models.start(**layout)
    theirs, ours = engine.twins(engine.build, family, num_layers=1, **ACCUMULATING)
    expected = Trainer(theirs).step(0)
    mc2.enable(chunks=4)  # more stages than experts, so that an expert runs twice in a micro-batch
    assert_agree(Trainer(ours).step(0), expected)
    assert "bypassed" not in mc2.report().summary
    if layout:
        assert any("all_to_all" in entry.operation and entry.overlapped for entry in mc2.report())


@on_engine_ranks(2)
def test_latent_attention():
    from megatron.core import transformer

    models.start()
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 12}
    options = {"num_layers": 1, "num_query_groups": 8, "qk_layernorm": True, "rope_type": "rope", **sizes}
    mc2.enable()
    with mock.patch.object(transformer, "TransformerConfig", transformer.MLATransformerConfig):
        model = engine.build("llama", {"multi_latent_attention": True, "qk_layernorm": True}, **options)
    found = models.gradients(model, models.tokens())
    assert {"linear_q_up_proj", "linear_kv_up_proj", "linear_proj"} <= fused_layers()
    assert "bypassed" not in mc2.report().summary
    mc2.disable()
    assert_agree(found, models.gradients(model, models.tokens()))


@on_engine_ranks(2)
def test_mc2_can_be_switched_between_micro_batches():
    models.start()
    theirs, ours = engine.twins(engine.build, "llama", num_layers=1, **ACCUMULATING)
    expected, arms = Trainer(theirs).run(range(2)), iter([True, False, False, True])
    mc2.enable()
    ours.register_forward_pre_hook(lambda *_: set_overlap(next(arms)))
    assert_agree(Trainer(ours).run(range(2)), expected)
    assert {entry.calls for entry in mc2.report() if entry.layer in SLOTS} == {2}


@on_engine_ranks(2)
def test_a_comparison_times_the_engines_own_layers_as_its_other_arm():
    from transformer_engine.pytorch import LayerNormLinear

    models.start()
    theirs, ours = engine.twins(engine.build, "llama", num_layers=1, **ACCUMULATING)
    expected, trainer, arms = Trainer(theirs).run(range(10)), Trainer(ours), []
    mc2.enable(compare=3)
    ours.register_forward_pre_hook(lambda *_: arms.append(state.overlaps))
    with mock.patch.object(LayerNormLinear, "_get_quantizers", autospec=True, return_value=[None] * 6) as in_the_engine:
        assert_agree(trainer.run(range(10)), expected, 1e-4)
    assert mc2.comparison()["finished"] and in_the_engine.call_count == 2 * arms.count(False) > 0


@on_engine_ranks(2)
def test_the_profile_and_the_place_of_a_hang_name_the_layer(tmp_path):
    models.start()
    mc2.enable()
    model, found = engine.build("llama"), []
    for linear in parallel_linears(model):
        linear.layer.register_forward_hook(lambda *_: found.append(witness.last_place(places._memory)))
    with contextlib.redirect_stdout(io.StringIO()) as printed, mc2.profile(tmp_path):
        models.gradients(model, models.tokens())
    assert all(slot in printed.getvalue() for slot in SLOTS) == (dist.get_rank() == 0)
    with mock.patch.object(model.config, "cpu_offloading", True):  # which leaves the layer to the engine
        model.decoder.layers[1].mlp.linear_fc1(torch.ones(2, 1, models.HIDDEN, device=device()))
    assert re.search(r"layers\.1\.self_attention\.linear_qkv, forward, all_gather_matmul .* pipelined", found[4])
    assert re.search(r"layers\.1\.mlp\.linear_fc1, forward, all_gather_matmul .* megatron", found[-1])


@on_engine_ranks(2)
def test_the_live_check_stops_a_wrong_operator():
    import torch_npu

    models.start()
    mc2.enable(check=1)
    model = engine.build("llama", num_layers=1, hidden_size=512, dtype=torch.bfloat16)
    with mock.patch.object(torch_npu.fake, "fault", "swap"), pytest.raises(RuntimeError, match="ascend differs"):
        models.token_losses(model, models.tokens())


@on_engine_ranks(2)
def test_the_fused_loss():
    models.start()
    model, _ = engine.twins(engine.build, "llama", num_layers=1)
    expected = models.gradients(model, models.tokens())
    mc2.enable(fused_loss=True)
    assert_agree(models.gradients(model, models.tokens()), expected)
    assert "loss" in fused_layers()


@on_engine_ranks(2)
@pytest.mark.parametrize("bits", [None, "int8"])
def test_lora_and_eight_bits_are_those_on_megatrons_linears(bits, tmp_path):
    models.start()
    model = engine.build("gpt")
    other = adapt(of_mc2s_spec(model))
    adapt(model)
    if bits:
        mc2.quantize(model, bits), mc2.quantize(other, bits)
        assert {linear.layer.weight.dtype for linear in parallel_linears(model) if not linear.is_tied} == {torch.int8}
    expected = models.gradients(other, models.tokens())
    for switch in (mc2.disable, mc2.enable):
        switch()
        mc2.report(reset=True)
        # A last bit of difference between the two attentions can round an activation the other way.
        assert_agree(models.gradients(model, models.tokens()), expected, 5e-3 if bits else 1e-5)
    assert_all_fused()

    mc2.lora.save(model, tmp_path / "adapter.safetensors")
    again = mc2.lora.load(engine.build("gpt"), tmp_path / "adapter.safetensors")
    mc2.quantize(again, bits) if bits else mc2.lora.merge(again)
    torch.testing.assert_close(*(models.token_losses(x, models.tokens()) for x in (again, model)))


@on_engine_ranks(2)
@pytest.mark.parametrize(("family", "layout"), [("moe-overlap", {}), ("moe", {"tp": 1, "ep": 2})])
def test_lora_on_experts_and_with_recompute_is_that_of_the_local_spec(family, layout):
    models.start(**layout)
    options = {"num_layers": 1, **RECOMPUTING}
    local, model = models.build(family, **options), engine.build(family, **options)
    old, new = next(iter(RENAMED.items()))
    weights = {name.replace(old, new): parameter for name, parameter in local.named_parameters()}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    mc2.enable()
    assert_agree(Trainer(adapt(model)).run(range(2)), Trainer(adapt(local)).run(range(2)), 2e-5)


@on_engine_ranks(2)
def test_fp8_training_is_that_on_megatrons_linears():
    models.start()
    model = engine.build("llama")
    other, full = of_mc2s_spec(model), models.gradients(model, models.tokens())
    mc2.enable(precision="fp8")
    with mock.patch("mc2.backends.scaled.require_fp8"):  # the fake NPU is an Atlas A2
        found, expected = (models.gradients(x, models.tokens()) for x in (model, other))
    assert_agree(found, expected, 1e-2)
    assert all(models.relative_error(found[name], full[name]) > 2e-2 for name in full if name.endswith("fc1.weight"))


@on_engine_ranks(2)
def test_the_first_and_last_layers_stay_out_of_fp8_if_the_config_asks():
    models.start()
    mc2.enable(precision="fp8")
    with mock.patch("mc2.backends.scaled.require_fp8"):
        models.gradients(engine.build(num_layers=3, first_last_layers_bf16=True), models.tokens())
    assert sum(entry.calls for entry in mc2.report() if entry.direction == "forward" and "e4m3" in entry.dtype) == 4


@on_engine_ranks(2)
def test_quantizing_reaches_every_linear_beside_an_untied_head():
    models.start()
    model = mc2.quantize(engine.build("llama").requires_grad_(False))
    wide = [name for name, weight in model.named_parameters() if weight.dim() == 2 and weight.itemsize > 1]
    assert wide == ["embedding.word_embeddings.weight"]


@on_engine_ranks(2)
@pytest.mark.parametrize("with_addons", [False, True])
def test_a_checkpoint_moves_between_mc2_and_the_engine_and_across_sizes(with_addons, tmp_path):
    def build(seed):
        model = engine.build("llama", seed=seed)
        return mc2.quantize(adapt(model)) if with_addons else model

    models.start()
    mc2.enable()
    writer = build(0)
    Trainer(writer).step(0)
    losses = models.token_losses(writer, models.tokens())
    models.save_checkpoint(writer, tmp_path / "mc2")
    mc2.disable()
    models.start(tp=1)
    models.load_checkpoint(between := build(1), tmp_path / "mc2")
    if not with_addons:  # eight bits round only the activations that travel
        torch.testing.assert_close(models.token_losses(between, models.tokens()), losses)
    models.save_checkpoint(between, tmp_path / "engine")
    models.start()
    mc2.enable()
    models.load_checkpoint(reader := build(2), tmp_path / "engine")
    torch.testing.assert_close(models.token_losses(reader, models.tokens()), losses)


@on_engine_ranks(2)
def test_the_operation_fuser_is_named_and_skips_no_adapter():
    from megatron.core.extensions import transformer_engine as wrappers
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec as make_spec

    if "use_te_op_fuser" not in inspect.signature(make_spec).parameters:
        pytest.skip("this Megatron has no operation fuser")
    models.start()
    mc2.enable()
    model = engine.build("gpt", {"use_te_op_fuser": True}, num_layers=1)
    mlp = model.decoder.layers[0].mlp
    assert isinstance(mlp, wrappers.TEFusedMLP)
    # The double lacks the fuser's kernels.
    mlp._fused_impl = (lambda x: x + mlp.linear_fc1.weight.sum() + mlp.linear_fc2.weight.sum(),)
    with mock.patch.object(logger, "handle") as handle:
        models.gradients(model, models.tokens())
        torch.optim.SGD(model.parameters(), lr=0).step()
    said = "".join(call.args[0].getMessage() for call in handle.call_args_list)
    assert ("--use-transformer-engine-op-fuser" in said) == (dist.get_rank() == 0)
    assert mc2.report().summary.startswith("2 of the linears bypassed mc2")

    mc2.disable()
    found, expected = (models.gradients(adapt(x), models.tokens()) for x in (model, engine.build("gpt", num_layers=1)))
    assert_agree(found, expected)


@pytest.fixture
def pretrained(tmp_path):
    folder = hf_models.write(tmp_path / "model", "qwen3")
    (tmp_path / "logits.json").write_text(json.dumps(hf_models.their_logits(folder)))
    return folder


@hf_models.needs_hf
@on_engine_ranks(2)
def test_a_hugging_face_model_fills_it(pretrained):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    models.start()
    mc2.enable()
    checkpoint = Checkpoint(pretrained)
    config = models.config(**checkpoint.architecture.config)
    arguments = checkpoint.architecture.gpt | {"vocab_size": hf_models.WORDS + 1}
    model = GPTModel(config, get_gpt_layer_with_transformer_engine_spec(qk_layernorm=True), **arguments).to(device())
    filling.fill(model, checkpoint)
    hf_models.assert_logits(model, json.loads(pretrained.with_name("logits.json").read_text()))
    assert_all_fused()


@pytest.mark.slow
@pytest.mark.transformer_engine
def test_megatrons_training_loop_has_stocks_losses_with_every_linear_fused_and_resumes_from_stock(tmp_path):
    script, out = Script(ON_THE_ENGINE, tmp_path), tmp_path / "out"
    job = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --position-embedding-type rope --swiglu
        --max-position-embeddings 16 --tokenizer-type NullTokenizer --vocab-size 127
        --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0"""
    script.flags = script.flags.replace("--use-mc2", "")
    stock = script(job, f"--save {out} --save-interval 2")
    assert len(set(stock.losses)) == 5 and "mc2:" not in stock.printed
    rewind(out, 2)
    fused = script(job, f"--load {out} --use-mc2 --mc2-check 1")
    # Megatron may log the second step after a start as the mean of the first two.
    assert fused.losses[::2] == pytest.approx(stock.losses[2::2], abs=2e-5)
    # Each slot ran in two layers, for two micro-batches.
    calls = re.findall(r"^forward +(linear_\w+) .* float32 +2 +(\d+) +\w+ +pipelined", fused.printed, re.MULTILINE)
    assert dict(calls) == dict.fromkeys(SLOTS, "4") and "bypassed" not in fused.printed, fused.printed

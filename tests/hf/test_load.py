"""mc2.hf.load and fill against transformers, which runs in pytest's own process."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mc2
from mc2.hf import architecture
from mc2.hf.checkpoint import Checkpoint, Reader
from mc2.hf.filling import fill
from tests.support import hf_models, models
from tests.support.hf_models import WORDS, assert_logits
from tests.support.pool import device, on_ranks, run_on

pytestmark = [hf_models.needs_hf, pytest.mark.megatron]
on_two = pytest.mark.parametrize("world", [2])

LAYOUTS = {
    2: [{"tp": 1}, {"tp": 2}, {"tp": 1, "pp": 2}, {"tp": 1, "ep": 2}],
    4: [{"tp": 4}, {"tp": 2, "pp": 2, "ep": 2}],
}
LINEAR = {"rope_type": "linear", "factor": 3.0}
OLD_LENGTH = {"original_max_position_embeddings": 32}
LONG_ROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.5, 3.0], "long_factor": [4.0, 8.0]} | OLD_LENGTH
LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 8.0} | OLD_LENGTH
VARIANTS = {
    "llama3 rope": ("llama", {"rope_scaling": LLAMA_3, "head_dim": 16}),
    "linear rope": ("llama", {"rope_scaling": LINEAR}),
    "dynamic rope": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}}),
    "longrope": ("llama", {"rope_scaling": LONG_ROPE}),
    "yarn": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0} | OLD_LENGTH}),
    "attention bias": ("llama", {"attention_bias": True, "tie_word_embeddings": False}),
    "mlp bias": ("llama", {"mlp_bias": True}),
    "attention bias and norms": ("qwen3", {"attention_bias": True}),
    "keys that the family ignores": ("qwen2", {"attention_bias": True, "mlp_bias": True, "sliding_window": 3}),
    "no grouped queries": ("llama", {"num_key_value_heads": 8, "attention_dropout": 0.5}),
    "window": ("mistral", {"sliding_window": 5}),
    "another family's switch": ("mistral", {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1}),
    "rope that the family does not declare": ("mixtral", {"rope_scaling": LINEAR}),
    "keys of published models": ("llama", {"is_llama_config": True, "unsloth_fixed": True, "pretraining_tp": 2}),
    "window in some layers": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "window and experts": ("mixtral", {"sliding_window": 15, "num_experts_per_tok": 3}),
    "raw probabilities": ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 1}),
    "dense layers": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "stacked mixtral": ("mixtral", {"save": {"save_original_format": False}}),
    "stacked in shards": ("qwen3_moe", {"save": {"save_original_format": False, "max_shard_size": "20KB"}}),
}


def logits_match(cases, layouts):
    mc2.enable()
    for layout in layouts:
        models.start(**layout)
        for name, (folder, expected) in cases.items():
            if "ep" not in layout or name in ("mixtral", "qwen3_moe"):
                assert_logits(mc2.hf.load(folder).eval(), expected, note=f"{name}, {layout}")


def with_logits(folders):
    return {name: (folder, hf_models.their_logits(folder)) for name, folder in folders.items()}


@pytest.mark.parametrize("world", LAYOUTS)
def test_every_family_has_transformers_logits_in_every_layout(world, bases):
    run_on(world, logits_match, cases=with_logits(bases), layouts=LAYOUTS[world])


@on_two
def test_each_option_of_a_config_is_honoured(world, tmp_path):
    folders = {name: hf_models.write(tmp_path / name, family, **x) for name, (family, x) in VARIANTS.items()}
    folders["saved by transformers 4"] = old = hf_models.write(tmp_path / "old", "llama")
    scaling = {"type": "linear", "factor": 2.0}
    hf_models.edit(old / "config.json", rope_parameters=..., rope_theta=70, rope_scaling=scaling, head_dim=...)
    cases = with_logits(folders)
    # The same models as release 5 saves them, which release 4 would itself misread.
    for name, respelt in {
        "raw probabilities": {"num_experts": ..., "num_local_experts": 4},
        "linear rope": {"rope_theta": ..., "rope_scaling": None, "rope_parameters": LINEAR | {"rope_theta": 500.0}},
        "window in some layers": {"max_window_layers": 0, "layer_types": ["full_attention", "sliding_attention"]},
    }.items():
        folder = shutil.copytree(folders[name], tmp_path / f"{name} by 5")
        hf_models.edit(folder / "config.json", **respelt)
        cases[folder.name] = folder, cases[name][1]
    run_on(world, logits_match, cases=cases, layouts=[{"tp": 2}])


def test_an_option_that_transformers_declares_and_mc2_does_not_know_is_refused(tmp_path, monkeypatch):
    import transformers

    config, stock = hf_models.write(tmp_path, "llama") / "config.json", transformers.LlamaConfig.to_dict
    monkeypatch.setattr(transformers.LlamaConfig, "to_dict", lambda self: {"softcap": None} | stock(self))
    hf_models.edit(config, softcap=None)
    Checkpoint(tmp_path)
    hf_models.edit(config, softcap=30.0)
    with pytest.raises(ValueError, match=r"softcap = 30\.0, and mc2\.hf does not know that option"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts": 4, "num_local_experts": 2}, "another num_local_experts"),
        ("qwen2", {"rope_scaling": {"full_attention": LINEAR}}, "one set of them for all layers"),
        ("mistral", {"layer_types": ["full_attention"]}, "layer"),
        ("llama", {"is_causal": None}, "is_causal"),
    ],
)
def test_a_config_with_no_single_meaning_is_refused(family, changes, message, bases, tmp_path):
    hf_models.edit(shutil.copy(bases[family] / "config.json", tmp_path / "config.json"), **changes)
    with pytest.raises(ValueError, match=message):
        Checkpoint(tmp_path)


# What transformers asks of any model's config: keys that mc2 refuses, and keys that leave the logits alone.
REFUSED = {"is_causal", "per_layer_config", "quantization_config", "auto_map"}
HARMLESS = {"decoder", "generator", "text_encoder", "text_config", "gradient_checkpointing", "loss_type"}
HARMLESS |= {"vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"}


@pytest.mark.parametrize("family", hf_models.FAMILIES)
def test_transformers_model_reads_no_key_that_mc2_has_not_heard_of(family, bases, monkeypatch):
    import transformers

    config, read = transformers.AutoConfig.from_pretrained(bases[family]), set()
    stock = type(config).__getattribute__
    monkeypatch.setattr(type(config), "__getattribute__", lambda self, key: read.add(key) or stock(self, key))
    transformers.AutoModelForCausalLM.from_config(config)(hf_models.tokens(), use_cache=False)
    keys = {key for key in read - set(dir(transformers.PretrainedConfig())) if not key.startswith("_")}
    assert "rms_norm_eps" in keys
    unheard_of = keys - architecture.FAMILIES[family].applied - architecture._WITHOUT_EFFECT - REFUSED - HARMLESS
    assert not unheard_of, sorted(unheard_of)


def lengths_beyond_reach_are_refused(window, longrope):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    models.start()
    with pytest.raises(ValueError, match=r"longrope.* above 32 tokens.* not 34"):
        hf_models.our_logits(mc2.hf.load(longrope), hf_models.tokens(length=34))
    model = mc2.hf.load(window, layer_spec=get_gpt_layer_local_spec(normalization="RMSNorm"))
    assert_logits(model, hf_models.our_logits(mc2.hf.load(window))[..., :WORDS])
    short = hf_models.our_logits(model, hf_models.tokens(length=4))
    for layer in model.decoder.layers:  # as an adaptor's flash attention would replace it
        attention = layer.self_attention.core_attention
        attention.forward = lambda *args, stock=attention.forward, **kwargs: stock(*args, **kwargs)
    assert_logits(model, short[..., :WORDS], hf_models.tokens(length=4))
    with pytest.raises(ValueError, match=r"sliding_window = 5.* not 16"):
        hf_models.our_logits(model)


@on_two
def test_a_length_at_which_the_function_would_differ_is_refused(world, tmp_path):
    window = hf_models.write(tmp_path / "window", "mistral", sliding_window=5)
    longrope = hf_models.write(tmp_path / "rope", "llama", rope_scaling=LONG_ROPE)
    run_on(world, lengths_beyond_reach_are_refused, window=window, longrope=longrope)


def one_key_value_head(folder, expected):
    from megatron.core import __version__

    models.start()
    if __version__.startswith("0.12"):
        with pytest.raises(ValueError, match=r"num_query_groups.*size among 1\."):
            mc2.hf.load(folder)
    else:
        assert_logits(mc2.hf.load(folder), expected)


@on_two
def test_fewer_key_value_heads_than_ranks(world, tmp_path):
    folder = hf_models.write(tmp_path, "qwen3", num_key_value_heads=1)
    run_on(world, one_key_value_head, folder=folder, expected=hf_models.their_logits(folder))


def built(checkpoint, spec=None, words=256, gpt=(), **changes):
    """A model as a launch script builds one: by itself, and padded so that the second rank holds no word."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    config = models.config(**checkpoint.architecture.config | {"moe_token_dispatcher_type": "alltoall"} | changes)
    spec = spec or get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=config.qk_layernorm)
    return GPTModel(config, spec, **checkpoint.architecture.gpt | {"vocab_size": words} | dict(gpt)).to(device())


def padding_changes_nothing(folder, expected):
    from mc2.spec import get_gpt_layer_spec

    models.start()
    checkpoint, rows = Checkpoint(folder), hf_models.tokens(length=17).to(device())
    other = built(checkpoint, get_gpt_layer_spec(qk_layernorm=checkpoint.architecture.family.qk_norm))
    fill(other, checkpoint)
    mc2.enable()
    fused_into_main_grad = mc2.hf.load(folder, gradient_accumulation_fusion=True)
    for model in (mc2.hf.load(folder, sequence_parallel=False), fused_into_main_grad, other):
        trainer = models.Trainer(model, lr=0.0)
        for fused_loss in (False, True):
            mc2.enable(fused_loss=fused_loss)
            mc2.report(reset=True)
            trainer.ddp.zero_grad_buffer()
            trainer.optimizer.zero_grad()
            loss = trainer.ddp(rows[:, :-1], None, None, labels=rows[:, 1:]).mean()
            loss.backward()
            model.config.finalize_model_grads_func([trainer.ddp])
            gradient = model.embedding.word_embeddings.weight.main_grad.cpu().clone()
            whole = F.pad(torch.tensor(expected["embedding"]), (0, 0, 0, 2 * len(gradient) - WORDS))
            torch.testing.assert_close(gradient, whole.chunk(2)[dist.get_rank()], atol=1e-5, rtol=0)
            assert loss.item() == pytest.approx(expected["loss"], abs=1e-5)
            assert float(trainer.optimizer.step()[1]) == pytest.approx(expected["norm"], rel=1e-4)
            assert any(entry.layer == "loss" for entry in mc2.report()) == fused_loss
            assert not any("no fused loss" in entry.reason for entry in mc2.report())


@on_two
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_the_loss_and_gradients_are_transformers_whatever_the_spec_and_padding(world, family, tmp_path):
    rows, is_tied = hf_models.tokens(length=17), family == "qwen3"
    pad = int(rows[0, 11]) - WORDS * is_tied  # a negative one counts from the end
    folder = hf_models.write(tmp_path, family, attention_bias=True, tie_word_embeddings=is_tied)
    hf_models.edit(folder / "config.json", pad_token_id=pad)
    model = hf_models.theirs(folder)
    (loss := model(rows, labels=rows).loss).backward()
    assert model.model.embed_tokens.weight.grad[pad].any() == is_tied
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    expected = {"loss": loss.item(), "norm": norm.item(), "embedding": model.model.embed_tokens.weight.grad.tolist()}
    run_on(world, padding_changes_nothing, folder=folder, expected=expected)


def smoothed(logits, labels, smoothing):
    """Megatron's definition: the label keeps 1 - smoothing, and the other words share the rest."""
    share = smoothing * WORDS / (WORDS - 1)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=share)


def losses_see_only_words(folder, expected):
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region, vocab_parallel_cross_entropy

    rows, labels = (hf_models.tokens(seed).to(device()) for seed in (0, 1))
    losses = {
        "smoothed": lambda own, whole: vocab_parallel_cross_entropy(own, labels, 0.1).mean(),
        "smoothed and warm": lambda own, whole: vocab_parallel_cross_entropy(own / 2, labels, 0.3).mean(),
        "z": lambda own, whole: whole.logsumexp(-1).square().mean(),
        "entropy": lambda own, whole: -(whole.softmax(-1) * whole.log_softmax(-1)).sum(-1).mean(),
    }
    for tp in (2, 1):
        models.start(tp=tp)
        fill(other := built(checkpoint := Checkpoint(folder), sequence_parallel=False), checkpoint)
        for model in (mc2.hf.load(folder, sequence_parallel=False), other):
            for name, loss_of in losses.items():
                model.zero_grad()
                own = model(rows, None, None)
                (loss := loss_of(own, gather_from_tensor_model_parallel_region(own))).backward()
                gradient = model.output_layer.weight.grad.cpu()
                whole = F.pad(torch.tensor(expected[name][1]), (0, 0, 0, tp * len(gradient) - WORDS))
                assert loss.item() == pytest.approx(expected[name][0], rel=1e-5), name
                torch.testing.assert_close(gradient, whole.chunk(tp)[dist.get_rank() % tp], atol=1e-5, rtol=0)


@on_two
def test_label_smoothing_and_other_losses_of_the_logits_see_no_padding(world, bases):
    model, labels, expected = hf_models.theirs(bases["qwen2"]), hf_models.tokens(1), {}
    logits = model(hf_models.tokens()).logits
    for name, loss in {
        "smoothed": smoothed(logits, labels, 0.1),
        "smoothed and warm": smoothed(logits / 2, labels, 0.3),
        "z": logits.logsumexp(-1).square().mean(),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean(),
    }.items():
        expected[name] = loss.item(), torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True)[0].tolist()
    run_on(world, losses_see_only_words, folder=bases["qwen2"], expected=expected)


class GroupedExperts(torch.nn.Module):
    """Stores its weights as one of the grouped implementations does, none of which runs on a CPU."""

    def __init__(self, sequential, kind):
        super().__init__()
        self.count, first = len(sequential.local_experts), sequential.local_experts[0]
        self.kind, self.hidden = kind, first.linear_fc1.weight.shape[1]
        for number, shape in ((1, first.linear_fc1.weight.shape), (2, first.linear_fc2.weight.shape)):
            if kind == "GroupedMLP":
                flat = (self.hidden, -1) if number == 1 else (-1, self.hidden)
                self.register_parameter(
                    f"weight{number}", torch.nn.Parameter(torch.zeros(self.count, *shape).view(flat))
                )
                continue
            self.add_module(f"linear_fc{number}", linear := type(kind, (torch.nn.Module,), {})())
            shapes = (
                {f"weight{i}": shape for i in range(self.count)} if kind == "TE" else {"weight": (self.count, *shape)}
            )
            for name, size in shapes.items():
                linear.register_parameter(name, torch.nn.Parameter(torch.zeros(size)))

    def transposed(self, number, expert):
        if self.kind == "TE":
            return self.get_parameter(f"linear_fc{number}.weight{expert}").t()
        stored = self.get_parameter(f"weight{number}" if self.kind == "GroupedMLP" else f"linear_fc{number}.weight")
        return stored.view(self.count, *((self.hidden, -1) if number == 1 else (-1, self.hidden)))[expert]


@on_ranks(2)
def test_grouped_experts_get_the_sequential_ones_weights(bases):
    checkpoint = Checkpoint(bases["qwen3_moe"])
    for layout in ({"tp": 2}, {"tp": 1, "ep": 2}):
        models.start(**layout)
        sequential = mc2.hf.load(bases["qwen3_moe"]).decoder.layers[1].mlp.experts
        for kind in ("GroupedMLP", "TE", "MindSpeedTEPerformanceGroupedLinear", "Unknown"):
            model = built(checkpoint)
            model.decoder.layers[1].mlp.experts = grouped = GroupedExperts(sequential, kind)
            if kind == "Unknown":
                with pytest.raises(ValueError, match="does not know how Unknown stores weight"):
                    fill(model, checkpoint)
                continue
            fill(model, checkpoint)
            for i, expert in enumerate(sequential.local_experts):
                assert torch.equal(grouped.transposed(1, i).t(), expert.linear_fc1.weight.cpu())
                assert torch.equal(grouped.transposed(2, i).t(), expert.linear_fc2.weight.cpu())


def virtual_stages_match(folder, expected):
    from megatron.core import parallel_state

    models.start(tp=1, pp=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel_state, "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE", 2)
        patch.setattr(parallel_state, "_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK", 0)
        chunks = mc2.hf.load(folder)
        assert len(chunks) == 2
        assert_logits(chunks, expected)


@on_two
def test_virtual_stages(world, tmp_path):
    folder = hf_models.write(tmp_path, "qwen3_moe", num_hidden_layers=4, mlp_only_layers=[2], tie_word_embeddings=True)
    run_on(world, virtual_stages_match, folder=folder, expected=hf_models.their_logits(folder))


def reads_own_slices_in_the_stored_dtype(folder, expected):
    models.start()
    read, sizes = Reader.read, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reader, "read", lambda *args: sizes.append((part := read(*args)).numel()) or part)
        model = mc2.hf.load(folder)
    assert 0 < sum(sizes) <= sum(parameter.numel() for parameter in model.parameters())
    assert model.config.bf16
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert models.relative_error(hf_models.our_logits(model)[..., :WORDS], torch.tensor(expected)) < 0.03
    for overrides in ({"params_dtype": torch.float32}, {"bf16": False, "sequence_parallel": False}):
        assert_logits(mc2.hf.load(folder, **overrides), expected)
    model = mc2.hf.load(folder, bf16=False, sequence_parallel=False).eval()
    gathered = model(hf_models.tokens().to(device()), None, None, runtime_gather_output=True)
    assert torch.equal(gathered.cpu(), hf_models.our_logits(model))


@on_two
def test_a_rank_reads_only_its_slices_in_the_checkpoints_dtype(world, tmp_path):
    folder = hf_models.write(tmp_path, "qwen3", torch.bfloat16)
    run_on(world, reads_own_slices_in_the_stored_dtype, folder=folder, expected=hf_models.their_logits(folder))


@on_ranks(2)
def test_a_model_that_contradicts_the_checkpoint_is_refused(bases):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    models.start()
    for overrides, message in (
        ({"layernorm_epsilon": 0.5}, "layernorm_epsilon is 0.5, and the model .* needs 0.001"),
        ({"rotary_interleaved": True}, "rotary_interleaved is True"),
        ({"mtp_num_layers": 1}, "mtp_num_layers is 1, which may make .* another model"),
        ({"moe_router_load_balancing_type": "sinkhorn"}, "is 'sinkhorn', which may make"),
        ({"tensor_model_parallel_size": 1}, "is 1, and the initialized layout has 2"),
        ({"torch_dtype": torch.float32}, "no field torch_dtype. The dtype is params_dtype"),
    ):
        with pytest.raises(ValueError, match=message):
            mc2.hf.load(bases["qwen3"], **overrides)
    mc2.hf.load(
        bases["qwen3"], mtp_num_layers=None, hidden_size=32, hidden_dropout=0.1, recompute_granularity="selective"
    )
    with pytest.raises(ValueError, match=r"has no config\.json"):  # on every rank, though only one machine lacks it
        mc2.hf.load(bases["qwen3"].parent if dist.get_rank() else bases["qwen3"])
    checkpoint = Checkpoint(bases["qwen3"])
    for options, message in (
        ({"words": 100}, "vocab_size is 100, .* needs 101"),
        ({"gpt": {"share_embeddings_and_output_weights": False}}, "share_embeddings_and_output_weights is False"),
        ({"gpt": {"rotary_percent": 0.5}}, "rotary_percent is 0.5"),
        ({"spec": get_gpt_layer_local_spec()}, r"needs decoder.layers.\d.self_attention.[qk]_layernorm"),
    ):
        with pytest.raises(ValueError, match=message):
            fill(built(checkpoint, **options), checkpoint)
    with pytest.raises(ValueError, match="is quantized"):
        fill(mc2.quantize(built(checkpoint).requires_grad_(False)), checkpoint)


def refuse_bad_batches(folder):
    models.start()
    model = mc2.hf.load(folder)
    for switch in (mc2.disable, mc2.enable):
        switch()
        for shape, message in {(0, 8): "no tokens", (2, 0): "no tokens", (1, 7): "7 .* multiple of 2, or load"}.items():
            with pytest.raises(ValueError, match=message):
                model(torch.zeros(shape, dtype=torch.long, device=next(model.parameters()).device), None, None)


def test_a_batch_that_megatron_cannot_take_is_explained(tmp_path):
    run_on(2, refuse_bad_batches, folder=hf_models.write(tmp_path, "llama"))

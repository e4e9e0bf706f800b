"""Adapters to and from peft, judged by peft's own logits."""

import json
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import mc2
from mc2.cli import main
from mc2.core import log
from mc2.hf import from_peft
from mc2.hf.checkpoint import Checkpoint, Reader
from mc2.lora.injection import adapters_of
from tests.support import adapters, hf_models, models
from tests.support.hf_models import WORDS, assert_logits, their_logits
from tests.support.pool import on_ranks, run_on

pytestmark = [hf_models.needs_hf, pytest.mark.megatron]
on_two = pytest.mark.parametrize("world", [2])

LAYOUTS = {
    2: [{"tp": 1}, {"tp": 2}, {"tp": 1, "pp": 2}, {"tp": 1, "ep": 2}],
    4: [{"tp": 4}, {"tp": 2, "pp": 2, "ep": 2}],
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@torch.no_grad()
def tuned(base, unfrozen=(), loading=None, **options):
    """The same random adapters in every layout."""
    model = mc2.lora.inject(mc2.hf.load(base, **loading or {}).eval(), **{"rank": 3, "alpha": 6} | options)
    for linear, _ in adapters_of(model):
        shapes = adapters.whole_shapes(linear, 3)
        adapters.fill(linear, {name: adapters.seeded(linear.name + name, shape) for name, shape in shapes.items()})
    for name, parameter in model.named_parameters():
        if name.endswith(unfrozen):
            parameter.mul_(1.1).requires_grad_()
    return model


def saved_in_each_layout(bases, layouts, folder, save):
    mc2.enable()
    found = []
    for layout in layouts:
        models.start(**layout)
        for family, base in bases.items():
            if "ep" not in layout or family in ("mixtral", "qwen3_moe"):
                save(model := tuned(base, dropout=0.1), path := folder / str(len(found)))
                found.append((base, path, hf_models.our_logits(model)[..., :WORDS].tolist()))
    return found


def assert_close(found, expected, note=""):
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=1e-4, rtol=0, msg=lambda x: note + x)


@pytest.mark.parametrize("world", LAYOUTS)
def test_peft_has_our_logits_for_every_family_and_layout(world, bases, tmp_path):
    save = mc2.hf.save_adapter if world == 2 else mc2.lora.save
    saved = run_on(world, saved_in_each_layout, bases=bases, layouts=LAYOUTS[world], folder=tmp_path, save=save)[0]
    for base, path, ours in saved:
        if save is mc2.lora.save:
            assert main(["export", str(path), "--base", str(base), "--to", str(path / "peft")]) == 0
            path /= "peft"
        assert_close(their_logits(base, path), ours, base.name)


def round_trips(cases, folder):
    found = []
    for i, (base, options) in enumerate(cases):
        models.start(tp=2)
        model = tuned(base, **options)
        mc2.hf.save_adapter(model, folder / str(i))
        mc2.lora.save(model, folder / f"{i}.safetensors")
        found.append(hf_models.our_logits(model)[..., :WORDS].tolist())
        expected = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
        again = mc2.hf.load_adapter(mc2.hf.load(base), folder / str(i))
        trainable = {name: p for name, p in again.named_parameters() if p.requires_grad}
        for name in {"output_layer.lora_B"} & expected.keys():  # a row of it only pads the vocabulary
            expected[name][-1] *= 1 - dist.get_rank()
        torch.testing.assert_close(trainable, expected, atol=0, rtol=0)
        assert {(x.options.alpha, x.options.dropout) for _, x in adapters_of(again)} == {(6, options.get("dropout", 0))}
    models.start(tp=1, pp=2)
    for i, (base, _) in enumerate(cases):
        assert_logits(mc2.hf.load_adapter(mc2.hf.load(base), folder / str(i)).eval(), found[i])
    return found


@on_two
def test_any_targets_and_trained_tensors_reach_peft_and_a_merged_model_and_come_back(world, bases, tmp_path):
    in_shards = {"save_original_format": False, "max_shard_size": "20KB"}
    mixed = hf_models.write(tmp_path / "mixed", "qwen3_moe", mlp_only_layers=[0], save=in_shards)
    cases = [
        (bases["llama"], {"targets": "layers.1.*.linear_qkv linear_fc2", "unfrozen": ("embeddings.weight",)}),
        (bases["qwen3"], {"unfrozen": ("layernorm.weight",), "dropout": 0.25}),
        (bases["qwen2"], {"targets": "output_layer linear_qkv"}),
        (bases["mistral"], {"unfrozen": ("output_layer.weight", "embeddings.weight")}),
        (bases["mixtral"], {"targets": "layers.0.*.2.linear_fc1", "dropout": 0.25}),
        (bases["mixtral"], {"targets": "linear_fc2"}),
        (mixed, {}),
        (mixed, {"targets": "mlp.linear_fc1 mlp.linear_fc2"}),
        (mixed, {"targets": "local_experts.*"}),
    ]
    for i, ours in enumerate(run_on(world, round_trips, cases=cases, folder=tmp_path)[0]):
        base, merged = cases[i][0], tmp_path / "merged"  # each takes the place of the last
        assert_close(their_logits(base, tmp_path / str(i)), ours, f"case {i}: ")
        source = tmp_path / (f"{i}.safetensors" if i % 2 == 0 else str(i))
        assert main(["export", str(source), "--base", str(base), "--to", str(merged), "--merge"]) == 0
        assert_close(their_logits(merged), ours, f"case {i}, merged: ")


PEFTS = [
    ("llama", {"target_modules": "all-linear"}, 6),
    ("llama", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "layers_to_transform": [1]}, 4),
    ("qwen2", {"target_modules": ["k_proj", "up_proj", "lm_head"], "bias": "all"}, 2),
    (
        "qwen3",
        {"target_modules": ATTENTION, "rank_pattern": {"1.self_attn.k_proj": 5}, "alpha_pattern": {"o_proj": 1}},
        9,
    ),
    ("mistral", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}, 2),
    ("llama", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 2),
    ("mixtral", {"target_modules": ["w1", "w2", "w3", "q_proj"]}, 4),
    ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, 2),
]


def loads_pefts(cases):
    from mc2.hf.filling import fill
    from mc2.spec import get_gpt_layer_spec

    models.start()
    mc2.enable()
    for base, adapter, rank, expected in cases:
        model = mc2.hf.load_adapter(mc2.hf.load(base), adapter)
        assert {x.options.rank for _, x in adapters_of(model)} == {rank}
        assert_logits(model, expected, note=adapter.name)
        if base.name.startswith("mistral"):  # its trained norms have other names in this spec
            checkpoint = Checkpoint(base)
            other = type(model)(model.config, get_gpt_layer_spec(), **checkpoint.architecture.gpt | {"vocab_size": 256})
            fill(other.to(next(model.parameters()).device), checkpoint)
            assert_logits(mc2.hf.load_adapter(other, adapter), expected)


@on_two
def test_pefts_own_adapters_load(world, bases, tmp_path):
    import peft

    cases = []
    for i, (family, options, rank) in enumerate(PEFTS):
        if options.keys() - peft.LoraConfig.__dataclass_fields__.keys():  # an older peft lacks the option
            continue
        adapter = hf_models.peft_adapter(bases[family], tmp_path / str(i), **options)
        cases.append((bases[family], adapter, rank, their_logits(bases[family], adapter)))
    run_on(world, loads_pefts, cases=cases)


@pytest.mark.parametrize(
    ("family", "options", "changes", "message"),
    [
        ("llama", {"use_dora": True}, {}, "use_dora = True"),
        ("llama", {}, {"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ("llama", {}, {"init_lora_weights": "pissa"}, "'pissa', which can change the base"),
        ("llama", {}, {"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ("llama", {}, {"r": 3}, r"q_proj.lora_A.weight as \(2, 32\).* \(3, 32\)"),
        ("llama", {}, {"target_modules": ["k_proj"]}, "factors for model.layers.0.self_attn.q_proj.*not target"),
        ("llama", {}, {"target_modules": "q_proj"}, "does not target"),
        ("llama", {}, {"target_modules": "("}, "unterminated"),
        ("llama", {}, {"exclude_modules": ".*1.self_attn.*"}, "factors for model.layers.1"),
        ("llama", {}, {"layers_to_transform": 0}, "factors for model.layers.1"),
        ("llama", {}, {"layers_to_transform": [0, 1], "layers_pattern": "h"}, "does not target"),
        ("llama", {}, {"target_modules": None, "init_lora_weights": False}, "no factors for .*v_proj"),
        ("llama", {}, {"rank_pattern": {"q_proj": 0}}, "its rank_pattern is"),
        ("llama", {}, {"alpha_pattern": ["q_proj"]}, "its alpha_pattern is"),
        ("llama", {"target_modules": ["lm_head"]}, {}, "lm_head.lora_A.*a tied output layer"),
        ("llama", {"modules_to_save": ["lm_head"]}, {}, "the model ties them"),
        ("mistral", {"target_modules": ["embed_tokens"]}, {}, "embed_tokens.lora_embedding_A"),
        ("mixtral", {"target_modules": ["gate"]}, {}, "mlp.gate.lora_A.*a router"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_is_another_function_is_refused_by_name(bases, tmp_path, family, options, changes, message):
    hf_models.peft_adapter(bases[family], tmp_path, **{"target_modules": ["q_proj"]} | options)
    hf_models.edit(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(ValueError, match=message):
        from_peft.read(tmp_path, Checkpoint(bases[family]))


@pytest.mark.parametrize("width", [24, 16, 32])  # the last two make a stack square
def test_stacked_experts_from_before_peft_0_19_1_are_transposed(tmp_path, width):
    base = hf_models.write(tmp_path / "base", "qwen3_moe", moe_intermediate_size=width)
    adapter = hf_models.peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj"])
    stacks, tensors = {"gate_up_proj": (".base_layer", 2 * width, 32), "down_proj": ("", 32, width)}, {}
    expected = hf_models.theirs(base)
    if not hasattr(expected.model.layers[0].mlp.experts, "gate_up_proj"):
        pytest.skip("transformers 4 does not stack its experts")
    for i, layer in enumerate(expected.model.layers):
        for name, (wrapper, rows, columns) in stacks.items():
            key = f"base_model.model.model.layers.{i}.mlp.experts{wrapper}"
            a = tensors[f"{key}.lora_A.weight"] = adapters.seeded(key, (8, rows))
            b = tensors[f"{key}.lora_B.weight"] = adapters.seeded(key + "B", (columns, 8))
            for expert in range(4):
                getattr(layer.mlp.experts, name).data[expert] += 3 * (b[:, expert::4] @ a.chunk(4)[expert]).T
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    targets = {"target_modules": [], "target_parameters": [f"experts.{name}" for name in stacks]}
    hf_models.edit(adapter / "adapter_config.json", peft_version="0.18.1", **targets)
    assert main(["export", str(adapter), "--base", str(base), "--to", str(tmp_path / "merged"), "--merge"]) == 0
    assert_close(their_logits(tmp_path / "merged"), expected(hf_models.tokens()).logits.tolist())


def warnings_of(call, *args, **options):
    log.say_once.cache_clear()
    with mock.patch.object(log.logger, "log") as logged:
        call(*args, **options)
    return " ".join(x.args[2] for x in logged.call_args_list)


@on_ranks(2)
@pytest.mark.parametrize(
    ("family", "layout", "options", "bits", "first"),
    [
        ("qwen2", {"tp": 2}, {"params_dtype": torch.float16}, None, "linear_fc2"),
        ("llama", {"tp": 1, "pp": 2}, {}, None, "layers.1.mlp.*"),
        ("mistral", {"tp": 2}, {"params_dtype": torch.bfloat16}, "int8", "linear_proj"),
        ("mixtral", {"tp": 1, "ep": 2}, {}, "fp8", "local_experts.3.*"),
    ],
)
def test_a_merged_first_stage_is_never_left_out(bases, tmp_path, family, layout, options, bits, first):
    def exported(stage, base):
        arguments = [tmp_path / stage, "--base", base, "--to", tmp_path / f"{stage}-{dist.get_rank()}", "--merge"]
        return main(["export", *map(str, arguments)])

    def second_stage(model):
        return mc2.lora.inject(mc2.quantize(model.requires_grad_(False), bits) if bits else model, targets="linear_qkv")

    models.start(**layout)
    base = bases[family]
    mc2.hf.save_adapter(second_stage(mc2.hf.load(base, **options)), tmp_path / "plain")
    assert exported("plain", base) == 0

    model = tuned(base, targets=first, alpha=0.5, loading=options)  # too light for the samples, and in other layers
    second_stage(mc2.lora.merge(model))
    with pytest.raises(ValueError, match=r"is no longer that of .* after mc2\.lora\.merge"):
        mc2.hf.save_adapter(model, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    mc2.lora.save(model, tmp_path / "file")
    mc2.hf.save_adapter(model, tmp_path / "forced", check_base=False)
    assert exported("file", base) == exported("forced", base) == 1
    if not bits:
        for load, name in ((mc2.lora.load, "file"), (mc2.hf.load_adapter, "forced"), (mc2.hf.load_adapter, "plain")):
            said = warnings_of(load, mc2.hf.load(base, **options), tmp_path / name)
            assert ("trained on a base with another" in said) == (name != "plain" and dist.get_rank() == 0)


@on_ranks(1)
def test_what_peft_or_vllm_would_not_do_is_said(bases, tmp_path):
    models.start(tp=1)
    base, folder = bases["qwen2"], tmp_path / "adapter"
    model = tuned(base)
    assert not warnings_of(mc2.hf.save_adapter, model, folder)
    assert "neither reads nor updates" in warnings_of(mc2.lora.save, model, folder)
    assert not warnings_of(mc2.hf.load_adapter, mc2.hf.load(base), folder)  # both are the same adapter
    assert "vLLM refuses" in warnings_of(mc2.hf.save_adapter, tuned(base, ("layernorm.weight",)), tmp_path / "norms")
    pefts = hf_models.peft_adapter(base, tmp_path / "pefts", target_modules=["q_proj"])
    assert "nothing but the shapes" in warnings_of(mc2.hf.load_adapter, mc2.hf.load(base), pefts)
    with pytest.raises(ValueError, match=r"is a peft adapter\. Read it with mc2\.hf\.load_adapter"):
        mc2.lora.load(mc2.hf.load(base), pefts)

    hf_models.edit(tmp_path / "norms" / "adapter_config.json", lora_dropout=0.5)
    assert from_peft.read(tmp_path / "norms", Checkpoint(base))[0].dropout == 0.5

    sharded = hf_models.write(tmp_path / "sharded", "qwen2", save={"max_shard_size": "20KB"})
    with pytest.raises(ValueError, match="transformers would take"):
        mc2.lora.save(model, sharded / "model.safetensors")
    orphan = tuned(sharded)
    shutil.rmtree(sharded)
    assert "could not be compared" in warnings_of(mc2.hf.save_adapter, orphan, tmp_path / "orphan")

    for name in ("value_head", "output_layer"):
        setattr(model := tuned(base), name, torch.nn.Linear(32, 1, bias=False))
        with pytest.raises(ValueError, match=rf"{name}\.weight was trained, and is no part.*mc2\.lora\.save"):
            mc2.hf.save_adapter(model, folder)


@on_ranks(2)
def test_a_base_that_one_rank_cannot_read_does_not_stop_the_save(bases, tmp_path):
    models.start()
    model = tuned(bases["llama"])
    failing = mock.patch.object(Reader, "read", side_effect=RuntimeError("unable to mmap"))
    with failing if dist.get_rank() == 1 else nullcontext():
        said = warnings_of(mc2.hf.save_adapter, model, tmp_path)
    assert ("unable to mmap" in said) == (dist.get_rank() == 0)
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("notes", ["[]", '{"version": 1}', '{"version": 1, "base_samples": "AAAA"}'])
def test_damaged_metadata_is_named(bases, tmp_path, notes):
    file = hf_models.peft_adapter(bases["llama"], tmp_path, target_modules=["q_proj"]) / "adapter_model.safetensors"
    file.write_bytes(safetensors.torch.save(safetensors.torch.load(file.read_bytes()), {"mc2.hf": notes}))
    with pytest.raises(ValueError, match=r"the metadata of adapter_model\.safetensors is damaged"):
        from_peft.read(tmp_path, Checkpoint(bases["llama"]))


@on_ranks(2)
def test_misuse_is_refused_on_every_rank_and_loses_nothing(bases, tmp_path):
    models.start()
    base, folder = bases["qwen2"], tmp_path / "adapter"
    mc2.hf.save_adapter(model := tuned(base), folder)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}

    with pytest.raises(ValueError, match="is not empty, and is no peft adapter that mc2 wrote"):
        mc2.hf.save_adapter(model, base)
    with pytest.raises(ValueError, match=r"_proj\.bias was trained.*mc2 export --merge"):
        mc2.hf.save_adapter(tuned(base, ("linear_qkv.bias",)), folder)
    with pytest.raises(ValueError, match="needs adapters of rank 3, and the model's have rank 8"):
        mc2.hf.load_adapter(mc2.lora.inject(mc2.hf.load(base)), folder)
    with pytest.raises(ValueError, match="trained on other base weights"):
        mc2.hf.load_adapter(adapters.same_base_everywhere(mc2.hf.load(base)), folder)
    with pytest.raises(ValueError, match=r"not from mc2\.hf\.load"):
        mc2.hf.save_adapter(adapters.adapted("llama"), folder)
    with pytest.raises(ValueError, match="already merged"):
        mc2.hf.load_adapter(mc2.lora.merge(model), folder)
    diverged = tuned(base)
    diverged.decoder.layers[1].mlp.linear_fc1.lora_B.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        mc2.hf.save_adapter(diverged, folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before

    # The base is still the checkpoint's after it is quantized, and the folder is ours to write again.
    mc2.hf.save_adapter(mc2.hf.load_adapter(mc2.quantize(mc2.hf.load(base).requires_grad_(False)), folder), folder)
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert (folder / "adapter_config.json").read_bytes() == before["adapter_config.json"]

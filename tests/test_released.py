"""What the releases 14650ef and a7a0ba0 promised: their interface, and the files in tests/stored/, which they wrote.

An interface may grow. Nothing listed here may be removed or changed, and the files are never written again.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import mc2
from mc2.bench import results
from mc2.core import devices
from tests.support import fake_training, hf_models, models
from tests.support.pool import Pool, on_ranks
from tests.support.unsharded import Case

STORED = Path(__file__).parent / "stored"
# The mean loss that the release gave for each stored model.
LOSSES = {"adapter": 4.298131, "int8 with adapters": 4.299114, "fp8": 4.330454}

LINEAR = "(x, weight, bias=None, *, group, sizes=None, gradient_accumulation_fusion=False)"
FUNCTION = "(ctx, input_, weight, bias, group, gradient_accumulation_fusion=False, sizes=None)"
SIGNATURES = {
    "mc2": {
        "ColumnSeqParallelLinear.forward": FUNCTION,
        "ColumnSeqParallelLinearWithFrozenWeight.forward": FUNCTION,
        "RowSeqParallelLinear.forward": FUNCTION,
        "RowSeqParallelLinearWithFrozenWeight.forward": FUNCTION,
        "activate": "()",
        "add_arguments": "(parser)",
        "all_gather_matmul": "(x, w, group, *, sizes=None)",
        "column_parallel_linear": LINEAR,
        "disable": "()",
        "enable": "(**settings)",
        "hf.load": "(name_or_folder, **config_overrides)",
        "hf.load_adapter": "(model, folder, *, check_base=True)",
        "hf.save_adapter": "(model, folder)",
        "initialize_cfg_from_args": "(args)",
        "linear_cross_entropy": "(x, weight, labels, *, group, gradient_accumulation_fusion=False)",
        "lora.inject": "(model, rank=8, alpha=None, dropout=0.0, targets=None, *, seed=0)",
        "lora.load": "(model, path, *, check_base=True)",
        "lora.merge": "(model)",
        "lora.save": "(model, path)",
        "matmul_all_reduce": "(x, w, group)",
        "matmul_reduce_scatter": "(x, w, group, *, sizes=None)",
        "profile": "(directory='mc2-profile')",
        "quantize": "(model, kind='int8')",
        "report": "(*, reset=False)",
        "row_parallel_linear": LINEAR,
        "turbo_config.override": "(**settings)",
        "turbo_config.update": "(**settings)",
    },
    "mc2.styles": {
        "ColwiseParallel": "(*, input_layouts=None, output_layouts=None, use_local_output=True)",
        "RowwiseParallel": "(*, output_layouts=None, use_local_output=True)",
        "SharedColwiseParallel": "(*names, input_layouts=None, use_local_output=True)",
    },
    "mc2.spec": {
        "LayerNormColumnParallelLinear": "(input_size, output_size, *, config, **options)",
        "LayerNormColumnParallelLinear.normalize": "(self, x)",
        "get_gpt_layer_spec": "(num_experts=None, qk_layernorm=False, normalization=None)",
    },
    "mc2.patches.device": {"adapt_megatron_to": "(device_type)"},
    "mc2.cli": {"main": "(argv=None)"},
}
# Each setting's default, and the text and the value of another that its flag takes.
SETTINGS = {
    "backend": ("auto", {name: name for name in ("auto", "ascend", "pipelined", "reference")}),
    "schedule": ("auto", {name: name for name in ("auto", "direct", "collective", "chunked", "serial")}),
    "chunks": (None, {"3": 3}),
    "check": (0, {"2": 2}),
    "tune": (None, {"plans.json": "plans.json"}),
    "profile": (None, {"traces": "traces"}),
    "profile_steps": (3, {"1": 1}),
    "lora_rank": (None, {"4": 4}),
    "lora_alpha": (None, {"0.5": 0.5}),
    "lora_dropout": (0.0, {"0.1": 0.1}),
    "lora_targets": (None, {"linear_qkv,linear_proj": "linear_qkv,linear_proj"}),
    "lora_save": (None, {"adapter": "adapter"}),
    "lora_load": (None, {"adapter": "adapter"}),
    "lora_checkpoints": ("full", {"full": "full", "adapters": "adapters"}),
    "precision": ("full", {"full": "full", "fp8": "fp8"}),
    "quantize": (None, {"int8": "int8", "fp8": "fp8"}),
    "hf_model": (None, {"org/name": "org/name"}),
}
SWITCHES = {"all_gather_recomputation": True, "fused_loss": False, "moe": True, "grouped_experts": True}
COMMON_FLAGS = "ranks device timeout dtype seq-length mc2-backend mc2-schedule mc2-chunks mc2-tune"
COMMON_FLAGS += " no-mc2-all-gather-recomputation"
FLAGS = {
    "verify": f"{COMMON_FLAGS} tp hidden steps text mc2-check no-mindspeed",
    "bench": f"{COMMON_FLAGS} shape model cases link repeats json chart",
    "export": "base to merge no-check-base",
    "run": "use-mc2 " + " ".join("mc2-" + name.replace("_", "-") for name in (*SETTINGS, *SWITCHES)),
}


def assert_keeps(function, released):
    """Further arguments are allowed if they have defaults and come after the released ones."""
    promised = inspect.signature(eval(f"lambda {released[1:-1]}: None")).parameters
    found = inspect.signature(function).parameters
    described = [(p.name, p.kind, p.default) for p in found.values()]
    assert [item for item in described if item[0] in promised] == [
        (p.name, p.kind, p.default) for p in promised.values()
    ]
    positional = [name for name, p in promised.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(found)[: len(positional)] == positional
    assert all(p.default is not p.empty for name, p in found.items() if name not in promised)


@on_ranks(1)
def test_names_and_arguments():
    for module, signatures in SIGNATURES.items():
        for path, released in signatures.items():
            found = importlib.import_module(module)
            assert path.split(".")[0] in getattr(found, "__all__", dir(found))
            for name in path.split("."):
                found = getattr(found, name)
            assert_keeps(found, released)
    assert importlib.import_module("mc2.spec").gpt_layer_spec.submodules
    assert issubclass(mc2.ColumnSeqParallelLinearWithFrozenWeight, mc2.ColumnSeqParallelLinear)
    assert issubclass(mc2.RowSeqParallelLinearWithFrozenWeight, mc2.RowSeqParallelLinear)


def test_custom_operators():
    shared = "str group, str settings, SymInt[]? sizes) -> (Tensor, Tensor)"
    assert [str(op.default._schema) for op in (torch.ops.mc2.linear, torch.ops.mc2.linear_backward)] == [
        f"mc2::linear(Tensor x, Tensor weight, bool is_column, bool keep, {shared}",
        f"mc2::linear_backward(Tensor grad, Tensor? x, Tensor? weight, bool is_column, {shared}",
    ]


def test_settings_and_their_flags():
    parser = mc2.add_arguments(argparse.ArgumentParser())
    for name, (default, values) in SETTINGS.items():
        assert getattr(mc2.turbo_config, name) == default
        for text, value in values.items():
            args = parser.parse_args(["--use-mc2", "--mc2-" + name.replace("_", "-"), text])
            assert (args.use_mc2, getattr(args, "mc2_" + name)) == (True, value)
            with mc2.turbo_config.override(**{name: value}):
                assert getattr(mc2.turbo_config, name) == value
    for name, default in SWITCHES.items():
        assert getattr(mc2.turbo_config, name) is default
        for prefix, value in (("--mc2-", True), ("--no-mc2-", False)):
            assert getattr(parser.parse_args([prefix + name.replace("_", "-")]), "mc2_" + name) is value


@pytest.mark.parametrize("command", FLAGS)
def test_the_commands_flags(command, capsys):
    from mc2.cli import main

    with pytest.raises(SystemExit, match="0"):
        sys.exit(main([command, "--help"]))
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {f"--{flag}" for flag in FLAGS[command].split()} <= set(words)


@on_ranks(2, cpu_only=True)
def test_the_reports_fields():
    mc2.turbo_config.update(backend="pipelined", schedule="direct", chunks=2)
    Case("column").check()
    names = ("operation", "rows", "k", "n", "dtype", "group_size", "backend", "path", "calls", "reason")
    first = ("all_gather_matmul", (24, 24), 8, 6, "float32", 2, "pipelined", "pipelined (direct x2)", 1)
    assert isinstance(mc2.report(), tuple)
    assert mc2.report()[0]._asdict() == dict(zip(names, (*first, "chosen in the settings"), strict=True))
    assert len(mc2.report()[0]) == len(names)
    assert mc2.report().fused_calls == 2
    attributes = {"direction": "forward", "layer": "", "bytes": 24 * 8 * 4, "overlapped": True, "exposed_because": ""}
    assert {name: getattr(mc2.report()[0], name) for name in attributes} == attributes
    assert mc2.report().summary == "3 of 3 transfers were overlapped, with 100% of the bytes."


@on_ranks(1)
def test_errors_keep_their_types_and_their_prefix():
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"^mc2: chunks must be"):
        mc2.turbo_config.chunks = 0
    with pytest.raises(TypeError, match=r"^mc2: the input is"):
        mc2.all_gather_matmul(x, x.double(), None)
    with pytest.raises(RuntimeError, match=r"^mc2: MindSpeed's"):
        mc2.initialize_cfg_from_args(argparse.Namespace(use_mc2=True, use_ascend_mc2=True))


@on_ranks(2, cpu_only=True)
def test_the_tuning_file_gives_its_plans(tmp_path):
    file = tmp_path / f"{dist.get_rank()}.json"
    text = (STORED / "tuning-v1.json").read_text().replace("AMD EPYC", devices.hardware_name(torch.device("cpu")))
    file.write_text(text)
    with mc2.turbo_config.override(tune=file):
        Case("column", trains="").check()
        (case := Case("row", trains="")).check()
        mc2.matmul_all_reduce(case.x, case.weight.t(), None)
    assert [entry.path for entry in mc2.report()] == ["pipelined (serial x1)", "pipelined (direct x4)", "reference"]
    assert file.read_text() == text


def test_the_benchmarks_json_is_still_tabulated_and_drawn(tmp_path):
    document = json.loads((STORED / "bench-v1.json").read_text())
    for case in document["cases"]:
        assert f"{case['contenders']['mc2']['median_ms']:.2f}" in results.table(case)
    results.draw_chart(document, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def stored_model(name=None):
    model = models.build("llama", seed=1, num_layers=1, ffn_hidden_size=16).requires_grad_(False)
    if name == "fp8-v1":
        mc2.quantize(model, "fp8")
    if name:
        model.load_state_dict(safetensors.torch.load_file(STORED / f"{name}-rank{dist.get_rank()}.safetensors"))
    return model


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("name", LOSSES)
def test_a_stored_model_gives_the_loss_that_it_gave(name):
    models.start()
    mc2.enable()
    if name == "adapter":
        model = mc2.lora.load(stored_model("base"), STORED / "adapter-v1.safetensors")
    elif name == "fp8":
        model = stored_model("fp8-v1")
    else:
        model = mc2.quantize(mc2.lora.inject(stored_model(), rank=3, alpha=6))
        models.load_checkpoint(model, STORED / "int8-with-adapters-v1")
    assert models.token_losses(model, models.tokens()).mean().item() == pytest.approx(LOSSES[name], abs=2e-5)


@hf_models.needs_hf
@pytest.mark.megatron
@on_ranks(1, 2, cpu_only=True)
def test_an_adapter_of_version_2_gives_the_loss_that_it_gave():
    models.start()
    model = mc2.lora.load(mc2.hf.load(STORED / "export-merged-v1"), STORED / "adapter-v2.safetensors")
    model.family = "llama"
    assert models.token_losses(model, models.tokens()).mean().item() == pytest.approx(4.262547, abs=2e-5)


def resume_from_adapters_alone():
    if not importlib.import_module("megatron.core").__version__.startswith("0.16"):
        pytest.skip("the optimizer's state is that of Megatron 0.16")
    base = f"--mc2-hf-model {STORED}/export-merged-v1 --tokenizer-type NullTokenizer --vocab-size 64"
    return fake_training.run(base, f"--use-mc2 --mc2-lora-rank 2 --load {STORED}/adapters-only-v1").losses


@hf_models.needs_hf
def test_a_checkpoint_of_adapters_alone_resumes_with_the_losses_that_it_gave():
    with contextlib.closing(Pool(2, cpu_only=True)) as fresh:  # the flags' patches stay for good
        assert fresh.run(resume_from_adapters_alone)[0] == pytest.approx([4.152575, 4.356650], abs=2e-5)

"""Adapters on disk: their own file, and Megatron's sharded checkpoints."""

import json
import os
import textwrap
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import mc2
from mc2.lora.injection import adapters_of
from tests.support import models
from tests.support.adapters import adapted, assert_same_parameters, same_base_everywhere, snapshot
from tests.support.commands import MC2, ROOT, run_as_ranks, succeeded
from tests.support.layers import layer_of
from tests.support.pool import on_ranks
from tests.support.unsharded import Case

pytestmark = pytest.mark.megatron


@on_ranks(4)
@pytest.mark.parametrize(
    ("family", "saved_at", "loaded_at"),
    [
        ("gpt", (2, 1, 1), (4, 1, 1)),
        ("llama", (2, 1, 1), (1, 1, 1)),
        ("llama", (2, 2, 1), (4, 1, 1)),
        ("llama", (1, 1, 1), (2, 2, 1)),
        ("moe", (2, 1, 2), (1, 1, 1)),
    ],
)
def test_an_adapter_moves_between_parallel_layouts(family, saved_at, loaded_at, tmp_path):
    models.start(*saved_at)
    mc2.lora.save(adapted(family), tmp_path / "adapter")
    models.start(*loaded_at)
    model = mc2.lora.load(same_base_everywhere(models.build(family)), tmp_path / "adapter")
    assert_same_parameters(model, snapshot(adapted(family)))
    assert {adapter.options.scale for _, adapter in adapters_of(model)} == {2}


@on_ranks(2)
def test_wrappers_leave_no_trace_in_the_file(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    models.start()
    model = adapted("llama")
    first, second = model.decoder.layers
    first.mlp.linear_fc1 = torch.compile(first.mlp.linear_fc1)
    model.decoder.layers = torch.nn.ModuleList([torch.compile(first), checkpoint_wrapper(second)])
    mc2.lora.save(torch.compile(model), tmp_path)
    plain = mc2.lora.load(same_base_everywhere(models.build("llama")), tmp_path)
    assert_same_parameters(plain, snapshot(adapted("llama")))


@on_ranks(2)
def test_loading_into_existing_adapters_takes_the_files_alpha(tmp_path):
    models.start()
    source = adapted()
    mc2.lora.save(source, tmp_path / "a.safetensors")
    model = mc2.lora.inject(same_base_everywhere(models.build()), rank=3, alpha=1)
    mc2.lora.load(model, tmp_path / "a.safetensors")
    assert torch.equal(models.token_losses(model, models.tokens()), models.token_losses(source, models.tokens()))


@on_ranks(2)
def test_a_wrong_base_or_a_bad_file_changes_nothing_on_any_rank(tmp_path):
    models.start()
    good = tmp_path / "good.safetensors"
    mc2.lora.save(adapted(), good)
    own = tmp_path / str(dist.get_rank())
    own.mkdir()
    (own / "cut.safetensors").write_bytes(good.read_bytes()[: -10 if dist.get_rank() else None])
    safetensors.torch.save_file({"x": torch.ones(1)}, own / "foreign.safetensors")
    safetensors.torch.save_file({"x": torch.ones(1)}, own / "newer.safetensors", {"mc2.lora": '{"version": 3}'})
    (own / "zeroed.safetensors").write_bytes(good.read_bytes()[:-500] + bytes(500))
    (own / "alpha.safetensors").write_bytes(good.read_bytes().replace(rb"alpha\": 6", rb"alpha\": 7"))
    tensors = safetensors.torch.load_file(good)
    version_1 = {"mc2.lora": json.dumps({"version": 1, "rank": 3, "alpha": 6, "dropout": 0.0, "targets": ["linear_*"]})}
    for name, value in (("stale", dist.get_rank()), ("nan", torch.nan)):
        tensors["decoder.layers.1.mlp.linear_fc2.lora_B"].fill_(value)
        safetensors.torch.save_file(tensors, own / f"{name}.safetensors", version_1)

    def base(**options):
        return same_base_everywhere(models.build(**options))

    for model, file, message in [
        (base(), own / "cut.safetensors", "cut.safetensors is cut off"),
        (base(), own / "foreign.safetensors", "not from mc2.lora.save"),
        (base(), own / "newer.safetensors", "format version 3"),
        (base(), own / "zeroed.safetensors", "checksum does not match"),
        (base(), own / "alpha.safetensors", "checksum does not match"),
        (base(), own / "nan.safetensors", "NaN or infinity in decoder.layers.1.mlp.linear_fc2.lora_B"),
        (base(), own / "stale.safetensors", "the ranks read different adapters"),
        (base(), own / "absent", "no adapter at"),
        (models.build(seed=5), good, "other base weights"),
        (base(ffn_hidden_size=64), good, r"linear_fc1.lora_B as \(128, 3\); the model needs \(64, 3\)"),
        (base(num_layers=3), good, "no lora_A for the model's decoder.layers.2"),
        (base(num_layers=1), good, "also adapts decoder.layers.1"),
        (mc2.lora.inject(base(), rank=2), good, "has rank 3"),
    ]:
        before = snapshot(model)
        with pytest.raises(ValueError, match=message):
            mc2.lora.load(model, file)
        assert_same_parameters(model, before)
    assert adapters_of(mc2.lora.load(models.build(seed=5), good, check_base=False))
    assert adapters_of(mc2.lora.load(base(dtype=torch.bfloat16), good))
    with pytest.raises(ValueError, match=r"good\.safetensors"):  # only rank 0 writes, and all hear of it
        mc2.lora.save(adapted(), good / "beneath a file")


@on_ranks(2)
def test_only_an_adapter_is_overwritten_and_only_by_a_sound_one(tmp_path):
    models.start()
    model, home = adapted(), tmp_path / str(dist.get_rank())
    home.mkdir()
    (home / "notes.txt").write_text("mc2.lora")
    safetensors.torch.save_file({"weight": torch.ones(1)}, home / "model.safetensors")
    with mock.patch.dict(os.environ, HOME=str(home)):
        mc2.lora.save(model, "~/adapter")
        mc2.lora.save(model, "~/adapter")
    before = {file: file.read_bytes() for file in home.rglob("*.*")}
    for name in ("notes.txt", "model.safetensors"):
        with pytest.raises(ValueError, match="is not an adapter"):
            mc2.lora.save(model, home / name)
    model.decoder.layers[0].mlp.linear_fc1.lora_B.data[0, 0] = torch.inf if dist.get_rank() else 0
    with pytest.raises(ValueError, match="Training has diverged"):
        mc2.lora.save(model, home / "adapter")
    assert {file: file.read_bytes() for file in home.rglob("*.*")} == before
    with mock.patch.dict(os.environ, HOME=str(tmp_path / "0")):
        assert_same_parameters(mc2.lora.load(model, "~/adapter"), snapshot(adapted()))


@on_ranks(1)
def test_format_version_1_opens(tmp_path):
    models.start()
    case = Case("column", k=2, n=2, bias=False, trains="")
    model = torch.nn.ModuleDict({"linear_qkv": layer_of(case)})
    config = {"version": 1, "rank": 1, "alpha": 3, "dropout": 0.0, "targets": ["linear_qkv"]}
    tensors = {"lora_A": torch.tensor([[1.0, 2]]), "lora_B": torch.tensor([[1.0], [-1]]), "base_sample": case.weight[0]}
    tensors = {f"_orig_mod.linear_qkv.{name}": tensor.detach().cpu() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, tmp_path / "adapter.safetensors", {"mc2.lora": json.dumps(config)})
    before = case.weight.clone()
    mc2.lora.merge(mc2.lora.load(model, tmp_path))
    assert (case.weight - before).tolist() == [[3, 6], [-3, -6]]


@on_ranks(4)
@pytest.mark.parametrize(("family", "targets"), [("llama", None), ("llama", "layers.1.mlp.*"), ("moe", None)])
def test_a_sharded_checkpoint_moves_between_tensor_parallel_sizes(family, targets, tmp_path):
    models.start(tp=2)
    models.save_checkpoint(adapted(family, targets), tmp_path)
    models.start(tp=4)
    model = mc2.lora.inject(models.build(family, seed=1), rank=3, targets=targets)
    models.load_checkpoint(model, tmp_path)
    assert_same_parameters(model, snapshot(adapted(family, targets)))


JOB = """
import os, sys, types, pytest, torch, wrapt, mc2
from unittest import mock
from tests.support import models
torch.distributed.init_process_group("gloo")
models.start()
base, tuned = sys.argv[1:]

# What the hooks use of Megatron-LM's training loop, which is not part of megatron.core.
job, loop = types.SimpleNamespace(save=None, no_save_optim=False), types.ModuleType("megatron.training.training")
loop.train, loop.save_checkpoint, loop.get_args = lambda step, model: models.Trainer(model[0]).run(), print, lambda: job
loop.setup_model_and_optimizer = loop.load_checkpoint = lambda: None
sys.modules[loop.__name__] = loop
wrapt.notify_module_loaded(loop)
# MindSpeed replaces the function wherever it finds that very object. MindSpeed-LLM's last save has a name of its own.
assert loop.save_checkpoint is print
saves, trainer = [], sys.modules.setdefault("trainer", types.ModuleType("trainer"))
loop.save_checkpoint = trainer.save_checkpoint = lambda step, model: saves.append(step)

with mc2.turbo_config.override(lora_rank=None):
    original = models.build(seed=1)
    models.save_checkpoint(original, base)
model = models.build()
models.load_checkpoint(model, base)
def losses(model): return models.token_losses(model, models.tokens())
assert torch.equal(losses(model), losses(original))
assert {name.split(".", 3)[3] for name, p in model.named_parameters() if p.requires_grad} == {
    "mlp.linear_fc1.lora_A", "mlp.linear_fc1.lora_B", "mlp.linear_fc2.lora_A", "mlp.linear_fc2.lora_B"}
models.Trainer(model).run()
assert not torch.equal(losses(model), losses(original))
models.save_checkpoint(model, tuned)
resumed = models.build()
models.load_checkpoint(resumed, tuned)
assert torch.equal(losses(resumed), losses(model))
with mc2.turbo_config.override(lora_targets="linear_fc1"), pytest.raises(RuntimeError, match="adapt different layers"):
    models.load_checkpoint(models.build(), tuned)

class SkipsInit(type(model)):  # as MindSpeed-LLM's GPTModel does
    def __init__(self, decoder):
        torch.nn.Module.__init__(self)
        self.decoder = decoder
class CallsInit(SkipsInit):
    def __init__(self, decoder):
        super().__init__(decoder)
with mc2.turbo_config.override(lora_rank=None):
    decoder = models.build().decoder
assert sum(p.requires_grad for p in CallsInit(decoder).parameters()) == 8

sys.modules["megatron.training"] = loop
for step, caller in enumerate((loop, trainer)):
    with mc2.turbo_config.override(lora_save=f"{tuned}/saved{step}"):
        caller.save_checkpoint(step, [resumed])
    assert saves[-1] == step and os.path.exists(f"{tuned}/saved{step}")
with mock.patch.object(job, "lora_target_modules", ["linear_qkv"], create=True), pytest.raises(ValueError, match="one"):
    loop.train(None, [resumed])
with mc2.turbo_config.override(lora_save=__file__), pytest.raises(ValueError, match="is not an adapter"):
    loop.train(None, [resumed])
assert torch.equal(losses(resumed), losses(model))
with mc2.turbo_config.override(lora_save=tuned + "/adapter"):
    loop.train(None, [resumed])
assert torch.equal(losses(mc2.lora.load(original, tuned + "/adapter")), losses(resumed))
legacy = types.ModuleType("megatron.training.checkpointing")
legacy.check_checkpoint_args = legacy.generate_state_dict = legacy._load_base_checkpoint = vars
wrapt.notify_module_loaded(legacy)
assert legacy.check_checkpoint_args(job) == vars(job)
with mc2.turbo_config.override(lora_alpha=5), pytest.raises(RuntimeError, match="--mc2-lora-alpha 2"):
    legacy.check_checkpoint_args(job)

models.start(tp=1, pp=2)
with mc2.turbo_config.override(lora_targets="layers.1.mlp.*"):
    models.Trainer(stage := models.build())
    job.save = tuned
    with pytest.raises(ValueError, match="on every pipeline stage, or add --no-save-optim"):
        loop.train(None, [stage])
with mc2.turbo_config.override(lora_targets="linear_fc1,linear_fc3"), pytest.raises(ValueError, match="'linear_fc3'"):
    models.Trainer(models.build())
print("resumed")
"""


@pytest.mark.slow
def test_the_flags_start_from_a_base_checkpoint_and_resume(tmp_path):
    (tmp_path / "job.py").write_text("if __name__ == '__main__':" + textwrap.indent(JOB, "    "))
    folders = [tmp_path / "base", tmp_path / "tuned"]
    flags = ["--use-mc2", "--mc2-lora-rank", "2", "--mc2-lora-targets", "linear_fc1, linear_fc2"]
    result = run_as_ranks(2, [*MC2, "run", tmp_path / "job.py", *folders, *flags], path=[ROOT])[0]
    assert "resumed" in succeeded(result).stdout


def test_the_flags_never_let_a_whole_model_train_instead(tmp_path):
    (tmp_path / "job.py").write_text("import torch\ntorch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()")
    (result,) = run_as_ranks(1, [*MC2, "run", tmp_path / "job.py", "--mc2-lora-rank", "2"])
    assert result.returncode == 1
    assert "the script built none of them" in result.stderr

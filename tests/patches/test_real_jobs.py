"""--mc2-hf-model, --mc2-quantize, --mc2-lora-load and adapter-only checkpoints, in the real training scripts."""

import re

import pytest

from mc2.cli import main
from tests.support import hf_models
from tests.support.real_jobs import ON_THE_ENGINE, VARIABLES, Script, forget, rewind

pytestmark = [hf_models.needs_hf, pytest.mark.megatron, pytest.mark.slow]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.fixture(params=VARIABLES)
def script(request, tmp_path):
    return Script(request.param, tmp_path)


def saving(folder):
    return f"--save {folder} --load {folder} --save-interval 2"


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"rope_scaling": LLAMA3}), ("qwen2", {}), ("qwen3", {}), ("mixtral", {}), ("qwen3_moe", {})],
)
def test_the_first_loss_is_transformers(script, family, options, tmp_path):
    model = hf_models.write(tmp_path / "model", family, **options)
    experts = "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1 --moe-token-dispatcher-type alltoall"
    experts += " --moe-grouped-gemm" * (script.stack in ("mindspeed", ON_THE_ENGINE))  # see docs/mindspeed.md
    run = script("--mc2-hf-model", model, experts * (family in ("mixtral", "qwen3_moe")))
    assert run.losses[0] == pytest.approx(script.their_loss(model), abs=1e-4)
    assert run.losses[-1] < run.losses[0]


def assert_resumes(resumed, whole):
    # Megatron may log the second step after a start as the mean of the first two.
    assert resumed.losses[::2] == pytest.approx(whole.losses[2::2], abs=2e-5)
    assert len(set(whole.losses)) == 5


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*"))


def test_lora_resumes_and_its_exports_give_transformers_the_next_loss(script, tmp_path):
    model, out, adapter = hf_models.write(tmp_path / "model", "qwen3"), tmp_path / "out", tmp_path / "adapter"
    job = f"--mc2-hf-model {model} --mc2-lora-rank 2 --lr-decay-style constant"
    whole = script(job, saving(out))
    rewind(out, 2)
    resumed = script(job, f"--load {out} --train-iters 4 --override-opt_param-scheduler --mc2-lora-save {adapter}")
    assert resumed.losses[0] == pytest.approx(whole.losses[2], abs=2e-5)

    for folder, flags in (("peft", []), ("merged", ["--merge"])):
        assert main(["export", str(adapter), "--base", str(model), "--to", str(tmp_path / folder), *flags]) == 0
    assert script.their_loss(model, tmp_path / "peft") == pytest.approx(whole.losses[4], abs=1e-4)
    assert script.their_loss(tmp_path / "merged") == pytest.approx(whole.losses[4], abs=1e-4)
    assert whole.losses[4] < whole.losses[3] - 0.01

    restarted = script(f"--mc2-hf-model {model} --mc2-lora-load {adapter} --train-iters 1")
    assert restarted.losses == pytest.approx(whole.losses[4:], abs=2e-5)


def test_adapters_alone_resume_on_their_own_base_only(script, tmp_path):
    model = hf_models.write(tmp_path / "model", "llama", intermediate_size=4096)
    out, adapter = tmp_path / "out", tmp_path / "adapter"
    lora = f"--mc2-lora-rank 1 --mc2-lora-targets linear_qkv,linear_proj {saving(out)}"
    lora += " --use-distributed-optimizer --dist-ckpt-optim-fully-reshardable" * script.is_sharded
    job = f"--mc2-hf-model {model} --mc2-lora-checkpoints adapters {lora}"
    whole = script(job, "--mc2-lora-save", adapter)
    assert whole.losses[0] == pytest.approx(script.their_loss(model), abs=1e-4)
    assert size_of(out / "iter_0000002") < size_of(model) / 10

    rewind(out, 2)  # the checkpoint wins over the adapter, which is from three steps later
    flags = f"{job} --mc2-lora-load {adapter} --save {tmp_path}/more"
    assert_resumes(script(flags, tp=1 if script.is_sharded else 2), whole)
    other = hf_models.write(tmp_path / "other", "llama", intermediate_size=4096, seed=1)
    assert "was trained on other base weights" in script.error(job, "--mc2-hf-model", other)


def test_qlora_from_a_megatron_checkpoint_resumes_from_both_kinds(script, tmp_path):
    model = hf_models.write(tmp_path / "model", "qwen2", num_hidden_layers=4)
    base, small, full = (tmp_path / name for name in ("base", "small", "full"))
    common = f"--mc2-hf-model {model} --bf16 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    trained = script(common, saving(base), tp=1, world=2)
    rewind(base, 4)
    job = f"{common} --use-distributed-optimizer --mc2-lora-rank 2 --mc2-quantize int8 --pretrained-checkpoint {base}"
    whole = script(job, saving(small), "--mc2-lora-checkpoints adapters", tp=1, world=2)
    assert 0 < abs(whole.losses[0] - trained.losses[4]) < 0.03
    rewind(small, 2)
    assert_resumes(script(job, saving(small), "--save", full, tp=1, world=2), whole)
    rewind(full, 4)
    forget(base)
    assert script(job, saving(full), tp=1, world=2).losses == pytest.approx(whole.losses[4:], abs=2e-5)
    assert f"there is no checkpoint in {base}" in script.error(job, saving(small), tp=1, world=2)


def test_use_flash_attn_keeps_a_models_window(tmp_path):
    script, model = Script("megatron", tmp_path), hf_models.write(tmp_path / "model", "mistral", sliding_window=5)
    run = script("--mc2-hf-model", model, "--use-flash-attn --mc2-check 1 --train-iters 1", tp=1)
    assert run.losses == pytest.approx([script.their_loss(model)], abs=1e-4)
    assert "Megatron's unfused one" not in run.printed and "leaves the attention" not in run.printed


def test_a_pipeline_checks_and_compares_and_reports_when_it_exits_early(script, tmp_path):
    """Nothing is learnt and all samples are alike, so both arms must give one loss and one gradient norm."""
    model = hf_models.write(tmp_path / "model", "llama")
    job = f"--mc2-hf-model {model} --pipeline-model-parallel-size 2 --lr 0 --train-iters 12 --exit-interval 10"
    run = script(job, "--mc2-check 1 --mc2-compare 4", world=4)
    assert run.losses == pytest.approx([script.their_loss(model)] * 10, abs=1e-4)
    norms = [float(norm) for norm in re.findall(r"grad norm: (\S+)", run.printed)]
    assert norms[0] > 0 and norms == pytest.approx([norms[0]] * 10, abs=2e-3)
    assert run.printed.count("--mc2-compare timed only 3 of 4 steps") == run.printed.count("Verdict: ") == 1

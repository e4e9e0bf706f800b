"""The real MindSpeed and MindSpeed-LLM on the fake NPU, with and without mc2. See docs/checking.md."""

import os
import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import engine, real_mindspeed
from tests.support.real_mindspeed import LLM, LLM_LORA, MOCK_DATA, SPLIT_EXPERTS, instruction_data, launch, with_adaptor

WITH_FUSED_LOSS = "--use-mc2 --mc2-fused-loss"


def checkouts(variable, script):
    """The folders that the variable lists, and the script from the first that has it."""
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to the folders of the checkouts")
    folders = [Path(folder) for folder in os.environ[variable].split(os.pathsep)]
    if any(
        "import megatron_adaptor" in file.read_text() for each in folders for file in each.glob("mindspeed/__init__.py")
    ):
        if not engine.WHEEL:
            pytest.skip(engine.NO_WHEEL)
        folders += [real_mindspeed.ADAPTOR, *map(Path, engine.PATH)]
    return folders, next(folder / script for folder in folders if (folder / script).exists())


def assert_trains_alike(fused, stock):
    assert len(stock.losses) == 5 and all(stock.norms)
    assert fused.losses == pytest.approx(stock.losses, abs=3e-3)
    assert fused.norms == pytest.approx(stock.norms, rel=1e-2, abs=2e-3)
    assert "not fused" not in fused.printed


def assert_loss_is_fused(job):
    assert "all_gather_cross_entropy" in job.printed and "no fused loss" not in job.printed


def pretraining(example, without, folder, *flags, world=2):
    """One of MindSpeed-LLM's own scripts, shrunk: without mc2, with it, and with the fused loss."""
    folders, script = checkouts("MC2_TEST_MINDSPEED_LLM", "pretrain_gpt.py")
    own = real_mindspeed.flags_of(script.parent / "examples/mcore" / example, without)
    job = (folders, script, real_mindspeed.SHRUNK, real_mindspeed.pretraining_data(folder), *flags)
    arms = ("", "--use-mc2", f"{WITH_FUSED_LOSS} --mc2-chunks 2")
    stock, *ours = (launch(*job, more, world=world, model=own) for more in arms)
    for fused in ours:
        assert_trains_alike(fused, stock)
    assert_loss_is_fused(ours[1])
    return stock, *ours


def saving(folder):
    return f"--save {folder} --save-interval 2"


def from_step_2(folder):
    (folder / "latest_checkpointed_iteration.txt").write_text("2")
    return f"--load {folder}"


def test_the_default_spec_is_fused_and_resumes(tmp_path):
    folders, script = checkouts("MC2_TEST_MINDSPEED", "pretrain_gpt.py")
    job = (folders, with_adaptor(script, tmp_path), MOCK_DATA)
    fused = launch(*job, "--use-mc2", saving(tmp_path))
    assert_trains_alike(fused, launch(*job))
    # The embedding and nine linears have a transfer in both passes. The five column layers also gather again.
    # The embedding is too small to gain from being cut, so its two are exposed.
    assert (fused.overlapped, fused.transfers) == (23, 25)
    resumed = launch(*job, "--use-mc2", from_step_2(tmp_path))
    assert resumed.norms == fused.norms[2:]


def test_lora_fusion_is_fused_and_its_checkpoints_resume_without_mc2(tmp_path):
    job = (*checkouts("MC2_TEST_MINDSPEED_LLM", "posttrain_gpt.py"), LLM, LLM_LORA, instruction_data(tmp_path))
    fused = launch(*job, "--finetune --use-mc2", saving(tmp_path))
    assert_trains_alike(fused, launch(*job, "--finetune"))
    # Sixteen are the eight adapters' own small transfers, one in each pass, which a fused operator cannot carry.
    # Only the small embedding's is exposed.
    assert (fused.overlapped, fused.transfers) == (33, 34)
    resumed = launch(*job, from_step_2(tmp_path))
    assert resumed.norms == pytest.approx(fused.norms[2:], rel=1e-2)


def test_our_lora_flags_adapt_mindspeed_llms_default_spec(tmp_path):
    job = (*checkouts("MC2_TEST_MINDSPEED_LLM", "posttrain_gpt.py"), LLM, instruction_data(tmp_path))
    fused = launch(*job, f"--finetune --use-mc2 --mc2-lora-rank 8 --mc2-lora-save {tmp_path}/a", saving(tmp_path))
    assert (fused.overlapped, fused.transfers) == (33, 34)
    factors = [tensor for key, tensor in load_file(tmp_path / "a/adapter.safetensors").items() if "lora_B" in key]
    assert [bool(factor.any()) for factor in factors] == [True] * 8
    resumed = launch(*job, "--mc2-lora-rank 8", from_step_2(tmp_path))
    assert resumed.norms == pytest.approx(fused.norms[2:], rel=1e-2)


def test_a_job_that_compares_trains_as_stock(tmp_path):
    folders, script = checkouts("MC2_TEST_MINDSPEED", "pretrain_gpt.py")
    job = (folders, with_adaptor(script, tmp_path), MOCK_DATA, "--train-iters 11")
    compared, stock = launch(*job, "--use-mc2 --mc2-check 1 --mc2-compare 3"), launch(*job)
    assert len(stock.losses) == 11 and compared.losses == pytest.approx(stock.losses, abs=1e-2)
    assert compared.norms == pytest.approx(stock.norms, rel=2e-2)
    assert (compared.overlapped, compared.transfers) == (23, 25)  # all but the small embedding's two
    assert compared.printed.count("--mc2-compare timed 3 steps") == compared.printed.count("Verdict: ") == 1


def test_the_fusion_outlasts_a_repatch(tmp_path):
    folders, script = checkouts("MC2_TEST_MINDSPEED", "pretrain_gpt.py")
    job = launch(folders, with_adaptor(script, tmp_path, repatch=True), MOCK_DATA, WITH_FUSED_LOSS, "--train-iters 1")
    assert "lookup_reduce_scatter" in job.printed and "not fused" not in job.printed
    assert_loss_is_fused(job)


def test_split_experts_hide_their_transfers_and_sort_by_the_vendors_kernels(tmp_path):
    folders, script = checkouts("MC2_TEST_MINDSPEED", "pretrain_gpt.py")
    if not (script.parent / "megatron/core/transformer/moe/legacy_a2a_token_dispatcher.py").exists():
        pytest.skip("stock's other dispatcher gathers uneven shards, which gloo cannot")
    job = (folders, with_adaptor(script, tmp_path), MOCK_DATA, SPLIT_EXPERTS, "--moe-permute-fusion")
    fused = launch(*job, "--use-mc2 --mc2-chunks 2", world=4)
    assert_trains_alike(fused, launch(*job, world=4))
    assert (fused.overlapped, fused.transfers) == (51, 53)  # all but each layer's counts
    for kernel in ("permute", "permute_grad", "unpermute", "unpermute_grad"):
        assert fused.printed.count(f"fake NPU: first {kernel}\n") == 4


def test_qwen3s_pretraining_script_trains_alike(tmp_path):
    without = "--num-layers-per-virtual-pipeline-stage"
    _, fused, _ = pretraining("qwen3/pretrain_qwen3_32b_4K_ptd.sh", without, tmp_path, real_mindspeed.QWEN3)
    assert (fused.overlapped, fused.transfers) == (23, 25)


def test_deepseek_v3s_pretraining_script_trains_alike_with_its_second_head(tmp_path):
    example, rival = "deepseek3/pretrain_deepseek3_671b_4k_ptd.sh", "--use-ascend-coc --coc-fused-kernel"
    jobs = pretraining(example, rival, tmp_path, real_mindspeed.DEEPSEEK_V3, world=4)
    stock, *ours = ([float(loss) for loss in re.findall(r"mtp_1 loss: (\S+)", job.printed)] for job in jobs)
    assert len(stock) == 5 and ours == [pytest.approx(stock, abs=3e-3)] * 2


def test_instruction_tuning_has_a_fused_loss_with_a_scale_and_a_cap(tmp_path):
    changes = "--finetune --output-multiplier-scale 2 --output-logit-softcapping 3 --cross-entropy-loss-fusion"
    job = (*checkouts("MC2_TEST_MINDSPEED_LLM", "posttrain_gpt.py"), LLM, changes, instruction_data(tmp_path))
    assert_trains_alike(fused := launch(*job, WITH_FUSED_LOSS), launch(*job))
    assert_loss_is_fused(fused)

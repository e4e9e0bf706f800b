"""Megatron-LM's own pretrain_gpt.py with the README's flags, on the fake NPU and without MindSpeed.

Name a checkout in MC2_TEST_MEGATRON_LM. It must be able to run its script: see examples/pretrain_gpt.sh.
"""

import os
import re
from pathlib import Path

import pytest

from tests.support import fake_npu
from tests.support.commands import MC2, run_as_ranks, succeeded

CHECKOUT = os.environ.get("MC2_TEST_MEGATRON_LM")
FLAGS = """
--tensor-model-parallel-size 2 --sequence-parallel --transformer-impl local --bf16
--num-layers 2 --hidden-size 512 --num-attention-heads 8 --position-embedding-type rope
--seq-length 64 --max-position-embeddings 64 --micro-batch-size 2 --global-batch-size 4
--train-iters 5 --lr 3e-4 --log-interval 1 --eval-iters 0 --eval-interval 1000
--mock-data --tokenizer-type NullTokenizer --vocab-size 1023 --num-workers 0
--use-distributed-optimizer --exit-signal-handler
"""

pytestmark = pytest.mark.skipif(not CHECKOUT, reason="set MC2_TEST_MEGATRON_LM to a checkout of Megatron-LM")


def pretrain(*flags):
    """The loss of each step, and all that was printed."""
    command = [*MC2, "run", Path(CHECKOUT, "pretrain_gpt.py"), *FLAGS.split(), *flags]
    results = run_as_ranks(2, command, path=[fake_npu.PATH, CHECKOUT])
    printed = "".join(succeeded(result).stdout + result.stderr for result in results)
    losses = [float(loss) for loss in re.findall(r"lm loss: (\S+)", printed)]
    print(*flags, losses)
    return losses, printed


def test_it_trains_as_stock_and_resumes(tmp_path):
    stock, _ = pretrain()
    fused, printed = pretrain("--use-mc2", "--save", tmp_path, "--save-interval", 2)
    assert len(stock) == 5
    assert fused == pytest.approx(stock, abs=5e-3)
    assert "within the operators' limits" in printed

    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")  # older releases ignore --ckpt-step
    resumed, _ = pretrain("--use-mc2", "--load", tmp_path, "--ckpt-step", 2)
    # Megatron may log the second step after a start as the mean of the first two.
    assert (len(resumed), resumed[0], resumed[2]) == (3, fused[2], fused[4])


@pytest.mark.parametrize("masks", ["", "--reset-attention-mask --reset-position-ids --vocab-size 31"])
def test_fused_attention_trains_as_the_unfused_and_resumes_from_it(masks, tmp_path):
    flags = ["--use-mc2", "--attention-dropout", 0, "--ckpt-format", "torch", *masks.split()]
    unfused, printed = pretrain(*flags, "--save", tmp_path, "--save-interval", 2)
    assert printed.count("Add --use-flash-attn") == 1
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    resumed, printed = pretrain(*flags, "--use-flash-attn", "--mc2-check", 1, "--load", tmp_path, "--ckpt-step", 2)
    assert "Add --use-flash-attn" not in printed
    assert resumed[::2] == pytest.approx(unfused[2::2], abs=5e-3)
    assert resumed[0] != unfused[2]  # which the same attention would give

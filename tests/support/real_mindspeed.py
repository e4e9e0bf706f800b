"""Launching the real MindSpeed and MindSpeed-LLM on the fake NPU, from checkouts that the environment names."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from tests.support import fake_npu
from tests.support.commands import MC2, run_as_ranks, succeeded

ADAPTOR = Path(__file__).with_name("adaptor")  # for MindSpeed 0.17 and later
MODEL = """
--tensor-model-parallel-size 2 --sequence-parallel --bf16 --num-layers 2 --hidden-size 512 --num-attention-heads 8
--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --use-flash-attn
--no-masked-softmax-fusion --attention-dropout 0 --hidden-dropout 0 --seq-length 64 --max-position-embeddings 64
--micro-batch-size 2 --global-batch-size 2 --train-iters 5 --lr 1e-3 --log-interval 1 --eval-iters 0
--eval-interval 1000 --num-workers 0 --ckpt-format torch
"""
# Megatron-LM 0.12 mocks tokens up to 4,095 whatever the vocabulary, and those beyond it give no gradient.
MOCK_DATA = "--mock-data --tokenizer-type NullTokenizer --vocab-size 4095"
SPLIT_EXPERTS = """
--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 256 --expert-model-parallel-size 2 --moe-grouped-gemm
--moe-token-dispatcher-type alltoall_seq --global-batch-size 4
"""
LLM = "--use-mcore-models --use-fused-rmsnorm --use-fused-swiglu"
LLM_LORA = """
--transformer-impl local --no-gradient-accumulation-fusion --lora-fusion --lora-r 8 --lora-alpha 16
--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2
"""
# What shrinks any of MindSpeed-LLM's pretraining scripts. Their learning rates would move nothing in five steps.
SHRUNK = """
--tensor-model-parallel-size 2 --hidden-size 512 --ffn-hidden-size 512 --num-attention-heads 8 --seq-length 64
--padded-vocab-size 512 --train-iters 5 --lr 1e-3 --num-workers 0
"""
QWEN3 = "--num-layers 2 --num-query-groups 2 --global-batch-size 2 --pipeline-model-parallel-size 1"
# On four ranks, which DualPipeV needs. The last layer is one of the script's empty ones.
# Each token takes every expert, and the learning rate is lower. Otherwise rounding soon moves a norm by over 1%.
DEEPSEEK_V3 = """
--num-layers 4 --noop-layers 3 --first-k-dense-replace 1 --pipeline-model-parallel-size 2 --global-batch-size 4
--expert-model-parallel-size 2 --num-experts 4 --moe-router-topk 4 --moe-router-num-groups 2 --moe-router-group-topk 2
--moe-ffn-hidden-size 256 --q-lora-rank 256 --kv-lora-rank 256 --vocab-size 512 --max-position-embeddings 4096
--lr-warmup-iters 0 --lr 2e-4
"""
# What MindSpeed tells its users to add to Megatron-LM's script.
WITH_ADAPTOR = """
import runpy, torch
import mindspeed.megatron_adaptor
if {repatch}:  # as verl does
    from mindspeed.megatron_adaptor import repatch
    repatch({{}})
runpy.run_path({script!r}, run_name="__main__")
"""


class Job(NamedTuple):
    losses: list
    norms: list
    overlapped: int  # in rank 0's first step
    transfers: int
    printed: str


def launch(checkouts, script, *flags, world=2, model=MODEL):
    """``mc2 run`` if one of mc2's flags is given, and plain Python otherwise."""
    words = " ".join(map(str, (model, *flags))).split()
    runner = [*MC2, "run"] if any("mc2" in word for word in words if word.startswith("--")) else [sys.executable]
    with mock.patch.dict("os.environ", fake_npu.ENVIRONMENT, CUDA_DEVICE_MAX_CONNECTIONS="1"):
        results = run_as_ranks(world, [*runner, script, *words], path=[fake_npu.PATH, *checkouts])
    printed = "".join(succeeded(result).stdout + result.stderr for result in results)
    losses, norms = (list(map(float, re.findall(rf"{name}: (\S+)", printed))) for name in ("lm loss", "grad norm"))
    counts = re.search(r"(\d+) of (\d+) transfers were overlapped", printed)
    job = Job(losses, norms, *(map(int, counts.groups()) if counts else (0, 0)), printed)
    print(*job[:4])
    return job


def with_adaptor(script, folder, repatch=False):
    path = Path(folder, "with_adaptor.py")
    path.write_text(WITH_ADAPTOR.format(script=str(script), repatch=repatch))
    return path


def flags_of(example, without=""):
    """What one of MindSpeed-LLM's example scripts gives to pretrain_gpt.py, but for its checkpoints."""
    text = re.sub(r'"your [^"]*"', "unset", example.read_text())
    only_prints = 'torchrun() { echo "$@"; }; python() { echo "$@"; }; tee() { cat; }\n'
    command = subprocess.run(["bash", "-c", only_prints + text], capture_output=True, text=True, check=True).stdout
    flags = re.split(r" (?=--)", command.partition("pretrain_gpt.py ")[2].strip())
    return " ".join(flag for flag in flags if flag.split()[0] not in ("--load", "--save", *without.split()))


def pretraining_data(folder):
    """Documents that are shorter than a sequence, so that --reset-attention-mask has several to keep apart."""
    _write(f"{folder}/text", [torch.cat([sample, torch.tensor([1])]) for sample in _samples(256)])
    return f"--data-path {folder}/text {_tokenizer(folder)}"


def instruction_data(folder):
    """The flags that give 64 random samples to posttrain_gpt.py."""
    for field in ("input_ids", "attention_mask", "labels"):
        samples = [torch.ones_like(sample) if field == "attention_mask" else sample for sample in _samples(64)]
        _write(f"{folder}/data_packed_{field}_document", samples)
    data = f"--data-path {folder}/data --split 100,0,0"
    return f"--stage sft --is-instruction-dataset --no-pad-to-seq-lengths {data} {_tokenizer(folder)}"


def _tokenizer(folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1").save_pretrained(folder)
    return f"--tokenizer-type PretrainedFromHF --tokenizer-name-or-path {folder}"


def _samples(count):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(2, 64, (9 + i % 23,), generator=generator) for i in range(count)]


def _write(prefix, samples):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for sample in samples:
        builder.add_item(sample)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")

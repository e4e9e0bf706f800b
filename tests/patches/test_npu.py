"""`mc2 run` on an NPU, which the fake NPU plays."""

import json
import sys
from unittest import mock

import pytest

from mc2.core import devices
from tests.support import fake_npu
from tests.support.commands import MC2, run, run_as_ranks, succeeded

# What pretrain_gpt.py asks of the device before its first step, from the parts that megatron-core lacks.
TRAINING = {
    "megatron/training/__init__.py": "",
    "megatron/training/arguments.py": "def validate_args(args, defaults={}): return args",
    "megatron/training/dist_signal_handler.py": "def get_device(local_rank=None): raise RuntimeError",
}
FIRST_JOB = """
import argparse, os, pytest, torch, torch_npu, torch.distributed as dist
from megatron.core.fusions.fused_bias_gelu import bias_gelu
from megatron.core.transformer.moe import moe_utils
from megatron.training import arguments, dist_signal_handler

assert not hasattr(bias_gelu, "_torchdynamo_orig_callable")
assert moe_utils.te_general_gemm is None
assert torch.npu.get_device_properties(0).major is torch.npu.get_device_capability() is None
assert torch.cuda.get_device_properties(torch.device("cuda:0")).major == torch.cuda.get_device_capability()[0] == 8
assert torch.cuda.get_device_properties(0).name == "Ascend910B3"
assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
assert eval("x.type()", {"__name__": "megatron.core", "x": torch.ones(1, device="cuda")}) == "torch.cuda.FloatTensor"
torch.cuda.nvtx.range_push("step")

fusions = dict.fromkeys(["masked_softmax_fusion", "apply_rope_fusion", "gradient_accumulation_fusion"], True)
assert list(vars(arguments.validate_args(argparse.Namespace(**fusions))).values()) == [False, False, True]

dist.init_process_group("nccl")
assert dist.get_backend() == "hccl"
assert dist_signal_handler.get_device().type == "npu"
times = [1_800_000_000.125, 1_800_000_001.25]
for op, expected in {"MIN": min(times), "MAX": max(times), "SUM": sum(times)}.items():
    start = torch.tensor([times[dist.get_rank()]], dtype=torch.double, device="cuda")
    dist.all_reduce(start, op=getattr(dist.ReduceOp, op), async_op=True).wait()
    assert start.item() == expected
with pytest.raises(RuntimeError, match="float64"):
    dist.reduce(start, 0)
with pytest.raises(RuntimeError, match="device type cpu"):
    dist.all_reduce(torch.nn.Linear(2, 2).weight.detach().abs())
dist.destroy_process_group()

optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
optimizer.step()  # the profile starts here, and the job ends before it is due to
"""
ADAPTOR = """
import os, sys, torch
all_reduce = torch.distributed.all_reduce
print("adaptor", "megatron" in sys.modules, sys.argv[1:])
from torch_npu.contrib import transfer_to_npu
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import torch_norm
assert torch.distributed.all_reduce is all_reduce, "the NPU is left to MindSpeed"
class PTNorm:
    def __new__(cls, config): config.use_fused_rmsnorm = True
torch_norm.WrappedTorchNorm = PTNorm
print("fused", hasattr(layers.RowParallelLinear.forward, "__wrapped__"))
"""
MINDSPEED_JOB = """
from mindspeed.megatron_adaptor import PTNorm
from megatron.core.tensor_parallel import layers
print("fused", hasattr(layers.RowParallelLinear.forward, "__wrapped__"))
PTNorm(layers)
assert layers.use_fused_rmsnorm
"""


def write_files(folder, files):
    files = {"mindspeed/__init__.py": "", "mindspeed/megatron_adaptor.py": ADAPTOR, **files}
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return [folder, fake_npu.PATH]


@pytest.fixture(autouse=True)
def _unadapted_environment(monkeypatch):
    for name in ("TORCHDYNAMO_DISABLE", "CUDA_DEVICE_MAX_CONNECTIONS"):
        monkeypatch.delenv(name, raising=False)


def test_a_first_job_starts_where_mindspeed_is_installed_and_not_imported(tmp_path):
    path = write_files(tmp_path, {**TRAINING, "job.py": FIRST_JOB})
    command = [*MC2, "run", tmp_path / "job.py", "--use-mc2", "--mc2-profile", tmp_path / "traces"]
    for rank, result in enumerate(run_as_ranks(2, command, path)):
        succeeded(result)
        assert json.loads((tmp_path / "traces" / f"rank{rank}.json").read_text())["traceEvents"]


def test_run_lets_the_adaptor_load_first_and_hides_the_flag_from_it(tmp_path):
    path = write_files(tmp_path, {"job.py": MINDSPEED_JOB})
    result = succeeded(run([*MC2, "run", tmp_path / "job.py", "--use-mc2", "--bf16"], path))
    assert result.stdout.splitlines() == ["adaptor False ['--bf16']", "fused False", "fused True"]


def test_without_mindspeed_the_npu_is_ready_before_the_script(tmp_path):
    (tmp_path / "job.py").write_text("import torch\nprint(torch.ones(1).cuda().is_npu, torch.cuda.device_count())")
    result = succeeded(run([*MC2, "run", tmp_path / "job.py", "--use-mc2"], [fake_npu.PATH]))
    assert result.stdout == "True 8\n"
    assert "never imported megatron.core" in result.stderr


def test_a_stray_folder_is_not_taken_for_torch_npu(tmp_path):
    with mock.patch.dict(sys.modules, torch_npu=None):
        without = devices.accelerators()
    (tmp_path / "torch_npu").mkdir()
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(tmp_path)]):
        sys.modules.pop("torch_npu", None)
        assert devices.accelerators() == without

"""Living with MindSpeed, through stand-ins that patch Megatron as its features do."""

import argparse
import contextlib
import functools
import sys
import types
from unittest import mock

import pytest
import torch

import mc2
from tests.support import models
from tests.support.commands import MC2, run, succeeded
from tests.support.layers import TRAINABLE, layer_of
from tests.support.pool import on_ranks
from tests.support.unsharded import Case, paths

NORM_LINEAR = f"""
import torch
from megatron.core.tensor_parallel.layers import {TRAINABLE}

class NormLinear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self._linear_forward_impl = {TRAINABLE}

    def forward(self, x, weight, bias):
        return self._linear_forward_impl(
            input=x, weight=weight, bias=bias, gradient_accumulation_fusion=False, allreduce_dgrad=False,
            sequence_parallel=True, grad_output_buffer=None, wgrad_deferral_limit=None,
        )
"""
WRAPPER = """
def wrap(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper
"""


@contextlib.contextmanager
def module_of(name, source):
    module = sys.modules[name] = types.ModuleType(name)
    module.functools = functools
    exec(source, vars(module))
    try:
        yield module
    finally:
        del sys.modules[name]


@pytest.mark.megatron
@on_ranks(2)
@pytest.mark.parametrize("trains", ["xwb", "xb"])
def test_a_layer_that_binds_megatrons_function_by_name_is_fused(trains):
    group = models.start()
    with module_of("mindspeed.te.norm_linear", NORM_LINEAR) as module:
        early, original = module.NormLinear(), getattr(module, TRAINABLE)
        mc2.enable()
        late = module.NormLinear()
        for layer in (early, late):
            case = Case("column", trains=trains, group=group)
            out = layer(case.x, case.weight, case.bias)
            assert ("Frozen" in out.grad_fn.name()) == ("w" not in trains)
            case.check(out)
        assert paths() == {"pipelined"}
        mc2.disable()
        assert early._linear_forward_impl is late._linear_forward_impl is getattr(module, TRAINABLE) is original


@pytest.mark.megatron
@on_ranks(2)
@pytest.mark.parametrize(
    ("home", "flag"),
    [
        ("mindspeed.core.tensor_parallel.mc2_feature.adaptor", "--use-ascend-mc2"),
        ("mindspeed.core.tensor_parallel.coc_feature.adaptor", "--use-ascend-coc"),
        ("mindspeed.core.tensor_parallel.unaligned_layers.adaptor", "--unaligned-linear"),
        ("mindspeed.core.memory.common", "--swap-attention"),
        ("mindspeed.core.transformer.moe.moe_feature.fb_overlap.modules", "--moe-fb-overlap"),
        ("mindspeed.core.qat.layers", "--qat-scheme"),
    ],
)
@pytest.mark.parametrize("patched_first", [True, False])
def test_a_patch_that_would_be_bypassed_is_refused_by_its_flag(home, flag, patched_first):
    from megatron.core.tensor_parallel import layers

    layer = layer_of(Case("row", group=models.start()))
    function = layers.LinearWithGradAccumulationAndAsyncCommunication
    with module_of(home, WRAPPER) as module:
        if home.endswith("adaptor"):
            subclass = type("Theirs", (layers.RowParallelLinear,), {"__module__": home})
            patch = mock.patch.object(layers, "RowParallelLinear", subclass)
        else:
            patch = mock.patch.object(function, "backward", staticmethod(module.wrap(function.backward)))
        if not patched_first:
            mc2.enable()
        with patch, pytest.raises(RuntimeError, match=f"Drop {flag}"):
            mc2.enable() if patched_first else torch.nn.Module().add_module("linear_fc2", layer)


@pytest.mark.parametrize("theirs_first", [True, False])
def test_a_parser_that_owns_the_flag_does_not_clash(theirs_first):
    parser = argparse.ArgumentParser()
    steps = [lambda: parser.add_argument_group("theirs").add_argument("--use-mc2", action="store_true")]
    steps.insert(theirs_first, lambda: mc2.add_arguments(parser))
    for step in steps:
        step()
    args = parser.parse_args(["--use-mc2", "--mc2-chunks", "2"])
    assert (args.use_mc2, args.mc2_chunks) == (True, 2)
    args.use_ascend_mc2 = True
    with pytest.raises(RuntimeError, match="Drop --use-ascend-mc2"):
        mc2.initialize_cfg_from_args(args)


def test_a_flag_that_mindspeed_llm_takes_for_itself_is_not_silently_lost():
    parser = mc2.add_arguments(argparse.ArgumentParser())
    parser.add_argument_group("theirs").add_argument("--use-mc2", action="store_true", dest="deprecated_use_mc2")
    with pytest.raises(RuntimeError, match="launch the script through `mc2 run`"):
        mc2.initialize_cfg_from_args(parser.parse_args(["--use-mc2"]))


def write_files(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)


FAKE_NPU = {
    "torch_npu/__init__.py": "class npu:\n    is_available = lambda: True\n    device_count = lambda: 8",
    "torch_npu/contrib/transfer_to_npu.py": "print('adapted')",
}
IS_FUSED = "print('fused', hasattr(layers.RowParallelLinear.forward, '__wrapped__'))"


def test_run_lets_the_adaptor_load_first_and_hides_the_flag_from_it(tmp_path):
    adaptor = f"""
import sys
print('adaptor', 'megatron' in sys.modules, sys.argv[1:])
from torch_npu.contrib import transfer_to_npu
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import torch_norm
class PTNorm:
    def __new__(cls, config): config.use_fused_rmsnorm = True
torch_norm.WrappedTorchNorm = PTNorm
{IS_FUSED}
"""
    job = f"import mindspeed.megatron_adaptor\nfrom megatron.core.tensor_parallel import layers\n{IS_FUSED}"
    job += "\nfrom mindspeed.megatron_adaptor import PTNorm\nPTNorm(layers)\nassert layers.use_fused_rmsnorm"
    write_files(
        tmp_path, {**FAKE_NPU, "mindspeed/__init__.py": "", "mindspeed/megatron_adaptor.py": adaptor, "job.py": job}
    )
    result = succeeded(run([*MC2, "run", tmp_path / "job.py", "--use-mc2", "--bf16"], path=[tmp_path]))
    assert result.stdout.splitlines() == ["adaptor False ['--bf16']", "adapted", "fused False", "fused True"]


def test_run_loads_torch_npus_adaptation_when_there_is_no_mindspeed(tmp_path):
    job = "import torch\nprint(torch.cuda.current_device.__module__)\nprint(torch.ones(1).type())"
    write_files(tmp_path, {**FAKE_NPU, "job.py": job})
    result = succeeded(run([*MC2, "run", tmp_path / "job.py", "--use-mc2"], path=[tmp_path]))
    assert result.stdout.splitlines() == ["adapted", "torch.cuda", "torch.cuda.FloatTensor"]
    assert "never imported megatron.core" in result.stderr

"""Living with MindSpeed, through stand-ins that patch Megatron as its features do."""

import argparse
import contextlib
import functools
import gc
import sys
import types
from unittest import mock

import pytest
import torch

import mc2
from tests.support import models
from tests.support.layers import TRAINABLE, layer_of
from tests.support.pool import on_ranks
from tests.support.unsharded import Case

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
        gc.freeze()
        mc2.enable()
        late = module.NormLinear()
        for layer in (early, late):
            case = Case("column", trains=trains, group=group)
            out = layer(case.x, case.weight, case.bias)
            case.check(out)
        assert mc2.report().fused_calls == 4
        mc2.disable()
        assert early._linear_forward_impl is getattr(module, TRAINABLE) is original
        late(case.x, case.weight, case.bias)
        assert mc2.report().fused_calls == 4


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

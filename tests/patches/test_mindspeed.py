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
from mc2.patches import mindspeed
from mc2.patches.fusion import fb_overlap, repatching
from tests.support import commands, fake_npu, models
from tests.support.layers import TRAINABLE, assert_as_stock, layer_of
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
SHARED_EXPERT = """
import torch

class SharedExpertMLPFbOverlap:
    def pre_forward_comm(self, x, group):
        return torch.distributed.all_reduce(x, group=group, async_op=True)

    pre_backward_comm = pre_forward_comm
"""
PATCH_MANAGER = """
from megatron.core.tensor_parallel import RowParallelLinear
original = RowParallelLinear.forward

class MindSpeedPatchesManager:
    @staticmethod
    def apply_patches():
        global found
        found, RowParallelLinear.forward = RowParallelLinear.forward, original

    @staticmethod
    def remove_patches():
        RowParallelLinear.forward = original
"""
FB_OVERLAP = "mindspeed.core.transformer.moe.moe_feature.fb_overlap.modules"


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
    ],
)
@pytest.mark.parametrize("patched_first", [True, False])
def test_a_rival_fusion_is_refused_by_its_flag(home, flag, patched_first):
    from megatron.core.tensor_parallel import layers

    layer = layer_of(Case("row", group=models.start()))
    subclass = type("Theirs", (layers.RowParallelLinear,), {"__module__": home})
    if not patched_first:
        mc2.enable()
    with mock.patch.object(layers, "RowParallelLinear", subclass), pytest.raises(RuntimeError, match=f"Drop {flag}"):
        mc2.enable() if patched_first else torch.nn.Module().add_module("linear_fc2", layer)


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(
    ("home", "falls_back", "reason"),
    [
        ("mindspeed.core.memory.common", (), ""),
        (f"{FB_OVERLAP}.layers", (), ""),
        (f"{FB_OVERLAP}.shared_experts", ("column",), "--moe-fb-overlap"),
        ("mindspeed.core.tensor_parallel.unaligned_layers.adaptor", ("column", "row"), "--unaligned-linear"),
        ("mindspeed.core.qat.layers", ("column", "row"), "--qat-scheme"),
        ("unheard_of", ("column", "row"), "unheard_of has changed"),
    ],
)
def test_another_patch_is_worked_beside_or_given_its_layers(home, falls_back, reason):
    from megatron.core.tensor_parallel import layers

    group, function = models.start(), layers.LinearWithGradAccumulationAndAsyncCommunication
    theirs = type("Theirs", (layers.RowParallelLinear,), {"__module__": home})
    with module_of(home, WRAPPER + SHARED_EXPERT) as module:
        if home.endswith("adaptor"):
            patch = mock.patch.object(layers, "RowParallelLinear", theirs)
        elif home.endswith("shared_experts"):
            patch = mock.patch.object(torch.distributed, "_all_gather_base", eval("lambda: None", vars(module)))
        else:
            patch = mock.patch.object(function, "backward", staticmethod(module.wrap(function.backward)))
        for kind in ("column", "row"):
            layer = layer_of(case := Case(kind, group=group))
            with patch:
                assert_as_stock(layer, case.x, fused=kind not in falls_back)
            assert reason in mc2.report(reset=True)[0].reason or kind not in falls_back


@pytest.mark.megatron
@on_ranks(1, cpu_only=True)
def test_the_search_for_importers_passes_over_what_only_claims_to_be_a_module():
    library = type("Lib", (), {"__slots__": (), "__class__": types.ModuleType})()  # as cffi's, which ms-swift loads
    sys.modules["_compiled.lib"] = library
    try:
        mc2.enable()
        assert hasattr(getattr(sys.modules["megatron.core.tensor_parallel"], TRAINABLE), "__wrapped__")
        mc2.disable()
    finally:
        del sys.modules["_compiled.lib"]


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_saved_tensors_may_be_swapped_out():
    """As --swap-attention does: each comes back only once, and a weight comes back without its main_grad."""
    models.start()
    model, saved = models.build(), []
    expected = models.gradients(model, models.tokens())
    mc2.enable()

    def pack(tensor):
        saved.append(box := [tensor.detach().clone()])
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, list.pop):
        for name, parameter in model.named_parameters():
            if "linear_" in name and name.endswith("weight"):
                parameter.main_grad = torch.zeros_like(parameter)
                model.get_submodule(name.removesuffix(".weight")).gradient_accumulation_fusion = True
        found = models.gradients(model, models.tokens())
    found |= {name: p.main_grad for name, p in model.named_parameters() if hasattr(p, "main_grad")}
    models.assert_agree(found, expected)
    assert mc2.report().fused_calls and saved


@pytest.mark.megatron
@on_ranks(2)
def test_our_patches_stay_on_top_when_mindspeed_patches_later():
    from megatron.core.tensor_parallel import RowParallelLinear

    models.start()
    model, original = models.build(num_layers=1), RowParallelLinear.forward

    def fused_calls():
        mc2.report(reset=True)
        models.token_losses(model, models.tokens())
        return mc2.report().fused_calls

    mc2.enable()
    expected = fused_calls()
    mc2.disable()
    repatching.FEATURE.undo()
    with module_of("mindspeed.patch_utils", PATCH_MANAGER) as module:
        mc2.enable()
        try:
            module.MindSpeedPatchesManager.apply_patches()
            assert (module.found, fused_calls()) == (original, expected)
        finally:
            module.MindSpeedPatchesManager.remove_patches()
        assert fused_calls() == expected
        mc2.disable()
    assert RowParallelLinear.forward is original


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("start", ["pre_forward_comm", "pre_backward_comm"])
def test_no_operator_shares_a_communicator_with_the_shared_expert_of_fb_overlap(start):
    group = models.start()
    model, batch = models.build(num_layers=1, hidden_size=512, params_dtype=torch.bfloat16), models.tokens()

    def backends():
        mc2.report(reset=True)
        models.token_losses(model, batch)
        return {entry.path.split()[0] for entry in mc2.report() if "matmul" in entry.operation}

    fb_overlap.FEATURE.undo()
    with fake_npu.installed(), module_of(f"{FB_OVERLAP}.shared_experts", SHARED_EXPERT) as module:
        mc2.enable(backend="ascend")
        assert backends() == {"ascend"}
        transfer = getattr(module.SharedExpertMLPFbOverlap(), start)(torch.ones(1), group)
        assert backends() == {"pipelined"} and "--moe-fb-overlap keeps" in str(mc2.report())
        transfer.wait()


@pytest.mark.parametrize("flag", ["--unaligned-linear", "--moe-fb-overlap"])
def test_a_flag_that_would_break_an_adapter_is_refused_only_with_lora(flag):
    options = argparse.Namespace(swap_attention=True, recompute_in_bubble=True, **{flag[2:].replace("-", "_"): True})
    mindspeed.refuse_options(options)
    mc2.turbo_config.lora_rank = 2
    with pytest.raises(RuntimeError, match=f"Drop {flag}, or drop --mc2-lora-rank"):
        mindspeed.refuse_options(options)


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


def test_transformer_engines_own_overlap_is_refused_before_the_script_runs(tmp_path):
    (tmp_path / "job.py").write_text("print('ran')")
    result = commands.run([*commands.MC2, "run", tmp_path / "job.py", "--tp-comm-overlap", "--use-mc2"])
    assert result.returncode and "Drop --tp-comm-overlap, or drop --use-mc2" in result.stderr and not result.stdout


def test_a_flag_that_mindspeed_llm_takes_for_itself_is_not_silently_lost():
    parser = mc2.add_arguments(argparse.ArgumentParser())
    parser.add_argument_group("theirs").add_argument("--use-mc2", action="store_true", dest="deprecated_use_mc2")
    with pytest.raises(RuntimeError, match="launch the script through `mc2 run`"):
        mc2.initialize_cfg_from_args(parser.parse_args(["--use-mc2"]))

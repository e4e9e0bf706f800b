"""The host for TransformerEngine's linears, one layer at a time. The right values are float64's, or TE's own."""

import contextlib
import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mc2
from mc2.layers.hosts import facts, transformer_engine
from tests.support import models
from tests.support.engine import on_engine_ranks
from tests.support.models import assert_agree
from tests.support.pool import device
from tests.support.unsharded import Case, Trace, assert_same, paths, restride, saved_tensors

KINDS = ("column", "norm", "row")
every_kind = pytest.mark.parametrize("kind", KINDS)


def layer_and_case(kind, config=None, options=None, group=None, **sizes):
    """One of Megatron's three wrappers, around the weight and the bias of a case."""
    from megatron.core.extensions import transformer_engine as wrappers

    case = Case("row" if kind == "row" else "column", group=group or models.start(), **sizes)
    (n, k), world = case.weight.shape, case.group.size()
    arguments = {
        "config": models.config(case.dtype, use_cpu_initialization=False, **config or {}),
        "init_method": torch.nn.init.zeros_,
        "bias": case.bias is not None,
        "skip_bias_add": False,
        "is_expert": False,
        **(options or {}),
    }
    if kind == "row":
        layer = wrappers.TERowParallelLinear(k * world, n, input_is_parallel=True, **arguments)
    else:
        cls = wrappers.TELayerNormColumnParallelLinear if kind == "norm" else wrappers.TEColumnParallelLinear
        layer = cls(k, n * world, gather_output=False, **arguments)
    layer.weight = case.weight
    if case.bias is not None:
        layer.bias = case.bias
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name.startswith("layer_norm"):
                parameter.add_(torch.linspace(-0.3, 0.4, k).to(parameter))
    return layer, case


def outcome(layer, x, call=None):
    """All that the layer returns, and every gradient."""
    leaves = {"x": x.detach().requires_grad_(), **{name: p for name, p in layer.named_parameters() if p.requires_grad}}
    results = torch.utils._pytree.tree_flatten_with_path((call or layer)(leaves["x"]))[0]
    results = {str(path): tensor for path, tensor in results if tensor is not None}
    loss = sum((x * torch.arange(x.numel()).view(x.shape).cos().to(x)).sum() for x in results.values())
    gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    return {name: tensor.detach() for name, tensor in (results | gradients).items()}


def assert_as_the_engine(layer, x, reason=None, tolerance=1e-5, call=None):
    """With a ``reason``, the call must stay with TE, and the report must give it."""
    mc2.disable()
    tracing = Trace if reason else contextlib.nullcontext
    with tracing() as their_trace:
        theirs = outcome(layer, x, call)
    mc2.enable()
    mc2.report(reset=True)
    with tracing() as our_trace:
        ours = outcome(layer, x, call)
    assert_agree(ours, theirs, 0 if reason else tolerance)
    assert all(ours[name].dtype == theirs[name].dtype and ours[name].shape == theirs[name].shape for name in ours)
    if reason:
        assert_left(reason)
        assert our_trace.events == their_trace.events
    else:
        assert mc2.report().fused_calls and "megatron" not in paths()


def assert_left(reason):
    assert paths() == {"megatron"}
    assert all(reason in entry.exposed_because for entry in mc2.report(reset=True))


@on_engine_ranks(2)
@pytest.mark.parametrize("kind", ["column", "row"])
def test_a_linear_is_the_unsharded_one(kind):
    mc2.enable()
    for sizes in (
        {},
        {"bias": False},
        {"trains": "xb"},
        {"trains": "w"},
        {"middle": ()},
        {"rows": 0},
        {"dtype": torch.bfloat16},
    ):
        layer, case = layer_and_case(kind, **sizes)
        out, bias = layer(case.x)
        assert bias is None and type(out.grad_fn).__name__.startswith(f"{kind.title()}SeqParallelLinear")
        case.check(out)
    assert "megatron" not in paths()


@on_engine_ranks(2)
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("is_zero_centered", [False, True])
@pytest.mark.parametrize("is_nvidias", [True, False])
def test_a_norm_linear_is_the_unsharded_one(normalization, is_zero_centered, is_nvidias):
    """Ascend's TE has no kernel of its own."""
    config = {"normalization": normalization, "layernorm_zero_centered_gamma": is_zero_centered}
    layer, case = layer_and_case("norm", config)
    whole = {"x": case._x, "weight": case._weight, "bias": case._bias}
    whole |= {name: p.cpu().double() for name, p in layer.named_parameters() if name.startswith("layer_norm")}
    whole = {name: tensor.detach().requires_grad_() for name, tensor in whole.items()}
    norm = F.layer_norm if normalization == "LayerNorm" else F.rms_norm
    normalized = norm(whole["x"], (8,), whole["layer_norm_weight"] + is_zero_centered, eps=layer.eps)
    right = F.linear(normalized + whole.get("layer_norm_bias", 0), whole["weight"], whole["bias"])
    right.backward(case._grad)

    mc2.enable()
    with contextlib.nullcontext() if is_nvidias else mock.patch.object(transformer_engine, "_kernel", lambda: None):
        out, _ = layer(case.x)
    out.backward(case.grad)
    found, expected = {"out": out.detach()}, {"out": case._shard(right, "out")}
    for name, leaf in {"x": case.x, **dict(layer.named_parameters())}.items():
        if name.startswith("layer_norm"):
            dist.all_reduce(leaf.grad, group=case.group)
        found[name] = leaf.grad
        expected[name] = whole[name].grad if name.startswith("layer_norm") else case._shard(whole[name].grad, name[0])
    assert_agree(found, expected)
    assert paths() == {"pipelined"}


@on_engine_ranks(2)
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_the_norm_runs_the_engines_kernels_as_often_and_keeps_no_more(normalization):
    import transformer_engine_torch as compiled
    from transformer_engine.pytorch import cpp_extensions

    layer, case = layer_and_case("norm", {"normalization": normalization}, dtype=torch.bfloat16)
    layer.fwd_ln_sm_margin, layer.inf_ln_sm_margin, layer.bwd_ln_sm_margin = 1, 2, 3
    found = []
    for switch in (mc2.disable, mc2.enable):
        switch()
        kernels = {
            name: mock.Mock(wraps=getattr(cpp_extensions, name))
            for name in (f"{normalization.lower()}_fwd", f"{normalization.lower()}_bwd")
        }
        with mock.patch.multiple(cpp_extensions, **kernels), mock.patch.multiple(compiled, **kernels):
            with saved_tensors() as saved:
                out, _ = layer(case.x)
            kept = sum(x.nbytes for x in saved if x.data_ptr() not in {p.data_ptr() for p in layer.parameters()})
            out.backward(case.grad)
            with torch.no_grad():
                layer(case.x)
        calls = [call.args for kernel in kernels.values() for call in kernel.call_args_list]
        found.append((kept, [[x for x in arguments if not torch.is_tensor(x)] for arguments in calls]))
    assert found[1] == found[0] and len(found[0][1]) == 3, found
    assert paths() == {"pipelined"}


@on_engine_ranks(2)
@every_kind
def test_options_that_stay_fused(kind):
    for options, sizes in (
        ({"skip_bias_add": True}, {}),
        ({"skip_bias_add": True}, {"bias": False}),
        ({}, {"trains": "x"}),
        ({}, {"middle": ()}),
    ):
        layer, case = layer_and_case(kind, options=options, **sizes)
        assert_as_the_engine(layer, case.x)
    layer, case = layer_and_case(kind, bias=False)
    assert_as_the_engine(layer, restride(case.x, "transposed"))
    assert_as_the_engine(layer, case.x, call=lambda x: layer(x=x))
    assert_as_the_engine(layer, case.x, call=lambda x: checkpoint(layer, x, use_reentrant=False))
    right = layer(case.x)[0]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(layer(case.x)[0], right)
    first = torch.autograd.grad(right, case.x, case.grad, retain_graph=True)[0]
    assert_same(torch.autograd.grad(right.mul_(2), case.x, restride(case.grad, "sliced"))[0], 2 * first)
    assert "megatron" not in paths()


@on_engine_ranks(2)
def test_a_norm_linear_takes_an_empty_batch_and_gives_its_normalised_input_to_other_adapters():
    mc2.enable()
    layer, case = layer_and_case("norm", rows=0)
    layer(case.x)[0].sum().backward()
    assert case.x.grad.shape == case.x.shape and not case.weight.grad.any()
    for skip_bias_add in (False, True):
        layer, case = layer_and_case("norm", options={"skip_bias_add": skip_bias_add})
        layer.return_layernorm_output = True
        assert_as_the_engine(layer, case.x)
        layer.return_layernorm_output_gathered = True
        assert_as_the_engine(layer, case.x, "gathered")


@on_engine_ranks(2)
@every_kind
def test_autocast(kind):
    layer, case = layer_and_case(kind, options={"skip_bias_add": True})

    def call(x):
        # TE asks about CUDA, and mc2 about the tensor's device.
        with torch.autocast(device().type, torch.bfloat16), torch.autocast("cuda", torch.bfloat16):
            out, bias = layer(x)
        assert out.dtype == bias.dtype == torch.bfloat16
        return out, bias

    assert_as_the_engine(layer, case.x, tolerance=1e-2, call=call)


@on_engine_ranks(2)
@every_kind
def test_the_ascend_operators_take_a_call_within_their_limits(kind):
    layer, case = layer_and_case(kind, rows=2, middle=(2,), k=256, n=256, dtype=torch.bfloat16, bias=False)
    assert_as_the_engine(layer, case.x, tolerance=1e-2)
    assert ("ascend" in paths()) == (device().type == "npu")


@on_engine_ranks(3)
def test_a_group_size_that_the_operators_lack_falls_back_and_is_still_fused():
    config = {"hidden_size": 24, "num_attention_heads": 3}
    for kind in KINDS:
        layer, case = layer_and_case(kind, config, rows=2, middle=(2,), k=256, n=256, dtype=torch.bfloat16, bias=False)
        assert_as_the_engine(layer, case.x, tolerance=1e-2)
        assert paths() == {"pipelined"}


@on_engine_ranks(2)
@every_kind
def test_without_sequence_parallelism(kind):
    layer, case = layer_and_case(kind, {"sequence_parallel": False})
    x = case.x if kind == "row" else case._x.to(case.x)
    assert_as_the_engine(layer, x, None if kind == "row" else "already hides")
    layer.requires_grad_(False)  # TE gives the bias of a frozen column layer no gradient
    assert_as_the_engine(layer, x)
    if kind == "row":
        with mock.patch.object(layer, "symmetric_ar_type", "two_shot"), engines_forward_replaced(layer):
            layer(x)
        assert "--symmetric-ar-type" in mc2.report()[-1].exposed_because


@on_engine_ranks(2)
@every_kind
def test_switches_that_megatron_changes_after_building(kind):
    layer, case = layer_and_case(kind)
    with mock.patch.object(layer, "parallel_mode", None):  # a shared expert with overlap
        assert_as_the_engine(layer, case.x, "caller makes the transfer")
    with mock.patch.object(layer, "sequence_parallel", False):
        assert_as_the_engine(layer, case.x, "switched off")
    assert_as_the_engine(layer, case.x)


@on_engine_ranks(2)
@every_kind
def test_a_layers_own_group_is_used(kind):
    models.start(tp=1)
    if sys.modules["megatron.core"].__version__.startswith("0.12"):
        pytest.skip("its layers take no group")
    layer, case = layer_and_case(kind, options={"tp_group": dist.group.WORLD}, group=dist.group.WORLD)
    layer.sequence_parallel = True  # a config of one rank refuses it
    assert_as_the_engine(layer, case.x)


@on_engine_ranks(2)
@pytest.mark.parametrize("kind", ["column", "row"])
def test_an_expert_with_other_tokens_on_each_rank_makes_no_transfer(kind):
    layer, case = layer_and_case(kind, options={"is_expert": True})
    assert facts(layer)[:3] == (*case._weight.shape[::-1], True)
    assert_as_the_engine(layer, case.x[: 1 + dist.get_rank()], "an expert's transfers")


@on_engine_ranks(2)
@pytest.mark.parametrize("kind", ["column", "row"])
@pytest.mark.parametrize("order", ["WW", "W-", "-W", "W-W"])
def test_main_grad_sums_micro_batches_whoever_takes_each(kind, order):
    layer, case = layer_and_case(kind, {"gradient_accumulation_fusion": True})
    case.weight.main_grad, case.weight.grad_added_to_main_grad = torch.zeros_like(case.weight), False
    for arm in order:
        mc2.enable() if arm == "W" else mc2.disable()
        copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
        with copying if arm == "W" else contextlib.nullcontext():
            out, _ = layer(case.x)
        out.backward(case.grad)
        assert case.weight.grad_added_to_main_grad
    assert_same(case.weight.main_grad, len(order) * case.weight_grad)


@on_engine_ranks(2)
@pytest.mark.parametrize("kind", ["column", "row"])
def test_frozen_changed_and_temporary_weights(kind):
    mc2.enable()
    layer, case = layer_and_case(kind, {"gradient_accumulation_fusion": True}, trains="xb")
    case.check(layer(case.x)[0])

    layer, case = layer_and_case(kind, trains="w")
    mc2.report(reset=True)
    case.check(layer(case.x)[0])
    assert not any(entry.direction == "backward" and "scatter" in entry.operation for entry in mc2.report())
    out, _ = layer(case.x)
    with torch.no_grad():
        case.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.grad)

    layer.weight = torch.nn.Parameter(case.weight.detach().clone())
    (out := layer(case.x)[0]).backward(case.grad)
    weight, layer.weight = weakref.ref(layer.weight), case.weight
    del out
    gc.collect()
    assert weight() is None


@on_engine_ranks(2)
def test_bad_shapes_are_named():
    mc2.enable()
    layer, case = layer_and_case("row")
    with pytest.raises(ValueError, match=r"\b7\b.*\b2\b"):
        layer(case.x[:7])
    layer, case = layer_and_case("norm")
    with pytest.raises(ValueError, match="has 4 features, and the layer's norm has 8"):
        layer(case.x[..., :4])


@contextlib.contextmanager
def engines_forward_replaced(layer):
    """In place of TE's own forward, for the options whose kernels the double lacks."""
    engines = next(cls for cls in type(layer).__mro__ if cls.__module__.startswith("transformer_engine"))
    with mock.patch.object(engines, "forward", return_value=torch.ones(1)) as forward:
        yield forward
    forward.assert_called_once()


def leaving_to_the_engine(layer):
    """Each reason, and a context in which it holds."""
    from megatron.core.extensions import transformer_engine as wrappers
    from transformer_engine.debug.pytorch.debug_state import TEDebugState
    from transformer_engine.pytorch import graph
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    def given(owner, **values):
        return mock.patch.multiple(owner, create=True, **values)

    yield "--fp8-format", given(FP8GlobalStateManager, is_fp8_enabled=lambda: True)
    yield "--fp8-format", given(FP8GlobalStateManager, is_fp8_calibration=lambda: True)
    yield "--fp8-format", given(layer, primary_weights_in_fp8=True)
    yield "nvdlfw_inspect", given(TEDebugState, debug_enabled=True)
    yield "--tp-comm-overlap", given(layer, ub_bulk_wgrad=True)
    yield "--tp-comm-overlap", given(layer, overlap_ag_fprop=True)
    if hasattr(layer, "layer_norm_weight"):
        yield "--recompute-norm", given(layer.config, recompute_norm=True)
    yield "--delay-wgrad-compute", given(layer.wgrad_store, enabled=True)
    yield "CPU offloading", given(layer.config, cpu_offloading=True)
    yield "FSDP", given(layer, fsdp_group=dist.group.WORLD)
    yield "a CUDA graph", given(layer.config, cuda_graph_impl="local")
    yield "a CUDA graph", given(graph, _IS_GRAPH_CAPTURING=True)
    yield "batch-invariant", given(layer.config, batch_invariant_mode=True)
    if hasattr(wrappers, "cpu_offload"):
        yield "CPU offloading", given(wrappers.cpu_offload, CPUOffloadEnabled=True)
    if hasattr(wrappers, "TEQuantizationParams"):
        recipe = wrappers.TEQuantizationParams(wrappers.TEQuantizationRecipe(), None)
        yield "--te-precision-config-file", given(layer, te_quant_params=recipe)


@on_engine_ranks(2)
@every_kind
def test_what_mc2_cannot_honour_stays_with_the_engine_and_the_report_says_why(kind):
    mc2.enable()
    layer, case = layer_and_case(kind)
    for reason, context in leaving_to_the_engine(layer):
        layer.is_first_microbatch = True
        with context, engines_forward_replaced(layer) as forward:
            assert layer(case.x) == (forward.return_value, None)
        assert_left(reason)
        if "fp8" in reason:  # TE casts its weight again in the first micro-batch. Megatron 0.21 asks its config
            assert forward.call_args.kwargs["is_first_microbatch"] is not False
    with mock.patch.object(layer.weight, "__fsdp_param__", True, create=True):
        layer.weight.get_main_grad = None
        assert_as_the_engine(layer, case.x, "Megatron-FSDP")
    assert_as_the_engine(layer, case.x)


@on_engine_ranks(2)
@every_kind
def test_code_that_another_package_has_changed_still_runs(kind):
    layer, case = layer_and_case(kind)
    module = sys.modules[f"transformer_engine.pytorch.module.{'layernorm_' * (kind == 'norm')}linear"]
    function = module._LayerNormLinear if kind == "norm" else module._Linear
    apply = function.apply
    with mock.patch.object(function, "apply", lambda *args: apply(*args)):  # as a quantization toolkit does
        assert_as_the_engine(layer, case.x, f"{__name__} has changed")


@on_engine_ranks(2)
def test_an_option_of_a_later_megatron_is_not_skipped():
    from megatron.core.extensions import transformer_engine as wrappers

    layer, case = layer_and_case("row")
    later = {"__name__": wrappers.__name__, "stock": wrappers.TELinear.forward}
    exec("def forward(self, x): return stock(self, 2 * x if self.doubles else x)", later)
    with mock.patch.object(wrappers.TELinear, "forward", later["forward"]):
        for layer.doubles, reason in ((True, "doubles is in use"), (False, None)):
            assert_as_the_engine(layer, case.x, reason)
        mc2.disable()


@on_engine_ranks(2)
def test_the_engines_own_overlap_is_refused_as_a_model_is_built():
    layer, _ = layer_and_case("row")
    layer.config.tp_comm_overlap = True
    mc2.enable()
    with pytest.raises(RuntimeError, match="Drop --tp-comm-overlap, or drop --use-mc2"):
        torch.nn.Module().linear_proj = layer


@on_engine_ranks(2)
@every_kind
def test_an_adapter_is_applied_once_by_every_way_through_the_layer(kind):
    layer, case = layer_and_case(kind, dtype=torch.bfloat16)  # the factors are fp32, which TE would refuse
    merged, _ = layer_and_case(kind, dtype=torch.bfloat16)
    model = torch.nn.ModuleDict({"linear_fc1": layer})
    mc2.lora.inject(model, rank=2, targets="linear_fc1")
    with torch.no_grad():
        layer.lora_B.fill_(0.5)
        merged.weight.add_(layer.lora_B @ layer.lora_A)
    right = {name: x for name, x in outcome(merged, case.x).items() if name == "x" or name.startswith("(")}
    found = [outcome(layer, case.x)]
    mc2.enable()
    found.append(outcome(layer, case.x))
    assert mc2.report(reset=True).fused_calls == 2
    with mock.patch.object(layer.config, "cpu_offloading", True):
        found.append(outcome(layer, case.x))
    assert not mc2.report().fused_calls
    for results in found:
        assert_agree({name: results[name] for name in right}, right, 2e-2)
        assert_agree(results, found[0], 2e-2)


@on_engine_ranks(2)
def test_a_quantized_layer_refuses_the_engines_fp8():
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    layer, case = layer_and_case("row", trains="")
    mc2.quantize(torch.nn.ModuleDict({"linear_fc2": layer}))
    with mock.patch.object(FP8GlobalStateManager, "is_fp8_enabled"), pytest.raises(ValueError, match="--fp8-format"):
        layer(case.x)

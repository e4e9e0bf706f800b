"""Megatron's own layers under the patch: what is fused, and what goes to Megatron's code."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support import models
from tests.support.layers import TRAINABLE, assert_as_stock, layer_of
from tests.support.pool import device, on_ranks
from tests.support.unsharded import FUNCTIONS, Case, assert_same, integers, paths

pytestmark = pytest.mark.megatron
both = pytest.mark.parametrize("kind", ["column", "row"])


@on_ranks(2, 4, 8)
@both
@pytest.mark.parametrize("trains", ["xwb", "xb"])
def test_a_patched_layer_matches_the_unsharded_one(kind, trains):
    case = Case(kind, trains=trains, group=models.start())
    layer = layer_of(case)
    mc2.enable()
    out, bias = layer(case.x)
    assert bias is None
    assert out.grad_fn.name() == FUNCTIONS[kind]["w" not in trains].__name__ + "Backward"
    case.check(out)
    assert mc2.report().fused_calls == 2


@on_ranks(2)
def test_enable_and_disable_are_idempotent_and_restore_everything():
    from megatron.core import tensor_parallel
    from megatron.core.tensor_parallel import layers

    def snapshot():
        names = {name: id(value) for name, value in vars(layers).items() if not name.startswith("__")}
        return names, dict(vars(layers.RowParallelLinear)), getattr(tensor_parallel, TRAINABLE)

    case = Case("row", group=models.start())
    mc2.enable(), mc2.disable()  # Apex's kernels stay, for the layers that were built with them
    layer, before = layer_of(case), snapshot()
    keys = list(layer.state_dict())
    mc2.enable()
    enabled, stale = snapshot(), layers.RowParallelLinear.forward
    mc2.enable(chunks=2)
    assert snapshot() == enabled != before
    assert mc2.turbo_config.chunks == 2
    assert list(layer.state_dict()) == keys
    mc2.disable()
    mc2.disable()
    assert snapshot() == before
    assert not layers._grad_accum_fusion_available or device().type != "cpu"
    case.check(stale(layer, case.x)[0])
    assert not mc2.report()


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "options", "arguments"),
    [
        ("column", {"gather_output": True}, {}),
        ("column", {}, {"runtime_gather_output": True}),
        ("column", {"gather_output": True}, {"runtime_gather_output": False}),
        ("column", {"skip_bias_add": True}, {}),
        ("column", {"disable_grad_reduce": True}, {}),
        ("column", {"skip_weight_param_allocation": True}, {"weight": None}),
        ("row", {"skip_bias_add": True}, {}),
    ],
)
def test_megatrons_layer_options_act_as_in_stock(kind, options, arguments):
    from megatron.core import __version__

    case = Case(kind, group=models.start())
    tied = {"weight": case.weight} if "weight" in arguments else {}
    # Megatron 0.12 gathers no output under sequence parallelism.
    refused = arguments.get("runtime_gather_output", options.get("gather_output")) and __version__.startswith("0.12")
    assert_as_stock(layer_of(case, **options), case.x, True, AssertionError if refused else None, **arguments | tied)


@on_ranks(2)
@both
def test_expert_layers_with_uneven_tokens_add_no_collective(kind):
    case = Case(kind, group=models.start())
    layer = layer_of(case, is_expert=True, skip_bias_add=True)
    assert_as_stock(layer, integers(3 + 4 * dist.get_rank(), 8).to(case.x), fused=False)


@on_ranks(2)
@both
@pytest.mark.parametrize("switch", [("explicit_expert_comm", True), ("sequence_parallel", False)])
def test_a_switch_thrown_after_construction_is_obeyed(kind, switch):
    case = Case(kind, group=models.start())
    layer = layer_of(case, skip_bias_add=True)
    setattr(layer, *switch)
    assert_as_stock(layer, case.x, fused=False)


@on_ranks(4)
@both
def test_a_layers_own_group_is_used(kind):
    from megatron.core.tensor_parallel import RowParallelLinear

    if "tp_group" not in inspect.signature(RowParallelLinear).parameters:
        pytest.skip("layers have no group of their own in this Megatron")
    models.start(tp=2)
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    case = Case(kind, group=group, seed=dist.get_rank() % 2)
    mc2.enable()
    case.check(layer_of(case, tp_group=group)(case.x)[0])
    assert paths() == {"pipelined"}


@on_ranks(2)
@both
@pytest.mark.parametrize("left_to_megatron", [False, True])
def test_accumulation_fusion_needs_no_apex(kind, left_to_megatron):
    case = Case(kind, group=models.start(), bias=False)
    mc2.enable()
    layer = layer_of(case, {"gradient_accumulation_fusion": True})
    if left_to_megatron:
        layer.weight.__class__ = type("Special", (torch.nn.Parameter,), {})
    layer.weight.main_grad, layer.weight.grad_added_to_main_grad = torch.zeros_like(case.weight_grad).to(case.x), False
    layer(case.x)[0].backward(case.grad)
    assert_same(layer.weight.main_grad, case.weight_grad)
    assert layer.weight.grad_added_to_main_grad
    assert paths() == {"megatron" if left_to_megatron else "pipelined"}


@on_ranks(2)
def test_deferred_weight_gradients_fill_and_drain_both_buffers():
    from megatron.core.utils import drain_embedding_wgrad_compute

    group = models.start()
    case, inputs, grads = Case("column", group=group, bias=False), [], []
    mc2.enable()
    layer = layer_of(
        case, {"gradient_accumulation_fusion": True}, embedding_activation_buffer=inputs, grad_output_buffer=grads
    )
    layer.config.defer_embedding_wgrad_compute = True
    case.weight.main_grad = torch.zeros_like(case.weight)
    for _ in range(2):
        layer(case.x)[0].backward(case.grad)
    assert (len(inputs), len(grads)) == (2, 2)
    takes_group = "tp_group" in inspect.signature(drain_embedding_wgrad_compute).parameters
    with torch.no_grad():
        drain_embedding_wgrad_compute(layer.config, inputs, grads, case.weight, *[group] * takes_group)
    assert inputs == grads == []
    assert_same(case.weight.main_grad, 2 * case.weight_grad)
    assert_same(case.x.grad, 2 * case.x_grad)


@on_ranks(2)
def test_an_unknown_option_goes_to_megatron_only_when_it_is_in_use():
    from megatron.core.tensor_parallel import layers

    def future(input, weight, bias, gradient_accumulation_fusion, allreduce_dgrad, sequence_parallel, novelty=1):
        return "Megatron's own"

    case = Case("column", group=models.start())
    with mock.patch.object(layers, TRAINABLE, future), contextlib.ExitStack() as stack:
        stack.callback(mc2.disable)
        mc2.enable()
        arguments = (case.x, case.weight, case.bias, False, False, True)
        case.check(getattr(layers, TRAINABLE)(*arguments, novelty=1))
        assert getattr(layers, TRAINABLE)(*arguments, 2) == "Megatron's own"
    assert "novelty is in use" in str(mc2.report())


@on_ranks(2)
def test_a_row_forward_that_reads_an_unknown_switch_goes_to_megatron_when_it_is_set():
    from megatron.core.tensor_parallel import layers

    def forward(self, input_):
        return (
            self.weight,
            self.bias,
            self.skip_bias_add,
            self.sequence_parallel,
            self.explicit_expert_comm,
            self.novelty,
        )

    case = Case("row", group=models.start())
    future = type(forward)(forward.__code__, vars(layers))
    with mock.patch.object(layers.RowParallelLinear, "forward", future), contextlib.ExitStack() as stack:
        stack.callback(mc2.disable)
        mc2.enable()
        layer = layer_of(case)  # only now, since a layer of 0.12 keeps its matmul until its own forward renews it
        layer.novelty = False
        case.check(layer(case.x)[0])
        layer.novelty = "on"
        assert layer(case.x)[-1] == "on"


@on_ranks(2)
def test_a_row_layer_whose_matmul_was_replaced_is_not_bypassed():
    from megatron.core.tensor_parallel import layers

    case = Case("row", group=models.start(), bias=False)
    layer = layer_of(case)
    mc2.enable()
    with mock.patch.object(layers, TRAINABLE, lambda input, weight, **_: 2 * input @ weight.t()):
        assert_same(layer(case.x)[0], 2 * case.expected)


@on_ranks(2)
@pytest.mark.parametrize("change", ["function", "argument"])
def test_an_unrecognised_megatron_is_refused_and_left_untouched(change):
    from megatron.core.tensor_parallel import layers

    forward = layers.RowParallelLinear.forward
    with mock.patch.dict(vars(layers)):
        if change == "function":
            del layers.linear_with_frozen_weight
        else:
            layers.linear_with_frozen_weight = lambda activations, weight: None
        with pytest.raises(RuntimeError, match=r"does not recognise megatron-core 0\..*linear_with_frozen_weight"):
            mc2.enable(chunks=5)
    assert layers.RowParallelLinear.forward is forward
    assert mc2.turbo_config.chunks is None


@on_ranks(2)
def test_an_indivisible_sequence_names_both_numbers():
    case = Case("row", group=models.start())
    mc2.enable()
    with pytest.raises(ValueError, match=r"length 7 .* size 2. Pad the sequence to a multiple of 2.$"):
        layer_of(case)(case.x[:7])
    with pytest.raises(ValueError, match="or pass sizes="):
        mc2.row_parallel_linear(case.x[:7], case.weight, group=case.group)


@on_ranks(2)
def test_a_refused_row_call_is_counted_once_with_its_own_reason():
    case = Case("row", group=models.start())
    layer = layer_of(case, {"sequence_parallel": False}, input_is_parallel=False)
    mc2.enable()
    layer(case._x.to(case.x))
    assert [(entry.calls, entry.reason) for entry in mc2.report()] == [(1, "the layer splits its own input")]


@on_ranks(2)
def test_a_job_with_accumulation_fusion_goes_on_after_disable():
    models.start()
    expected = models.Trainer(models.build()).run()
    mc2.enable()
    trainer = models.Trainer(models.build(gradient_accumulation_fusion=True))
    found = trainer.run([0])
    mc2.disable()
    models.assert_agree(found | trainer.run([1, 2]), expected, 1e-4)


@on_ranks(2)
def test_a_transfer_that_another_package_has_replaced_still_runs():
    from megatron.core.tensor_parallel import layers

    case, name = Case("row", group=models.start(), bias=False), "reduce_scatter_to_sequence_parallel_region"
    scatter = getattr(layers, name)
    mc2.enable()
    with mock.patch.object(layers, name, lambda *args, **kwargs: 2 * scatter(*args, **kwargs)):
        assert_same(layer_of(case)(case.x)[0], 2 * case.expected)


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "trains", "exposed"), [("row", "xw", 2), ("row", "x", 2), ("column", "x", 2), ("column", "xw", 1)]
)
def test_a_layer_that_is_left_to_megatron_counts_its_exposed_backward_too(kind, trains, exposed):
    case = Case(kind, group=models.start(), bias=False, trains=trains)
    case.weight.__class__ = type("Special", (torch.nn.Parameter,), {})
    mc2.enable()
    case.check(layer_of(case)(case.x)[0])
    assert mc2.report().summary.startswith(f"0 of {exposed} transfers")
    assert len({entry.bytes for entry in mc2.report()}) == 1

"""The four Functions against the unsharded layer, and the work that each pass does."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import mc2
from mc2.autograd.functions import linear
from mc2.autograd.linear import Recomputation
from mc2.autograd.passes import COLUMN, ROW, LinearOptions
from mc2.ops.operands import parallel_context
from tests.support.pool import device, on_ranks
from tests.support.unsharded import FUNCTIONS, PATHS, Case, Trace, assert_same, paths, saved_tensors

both = pytest.mark.parametrize("kind", ["column", "row"])


@on_ranks(2, 4, 8)
@both
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_output_and_gradients_match_the_unsharded_layer(kind, frozen, path):
    mc2.turbo_config.update(**PATHS[path])
    for recompute in (True, False):
        mc2.turbo_config.all_gather_recomputation = recompute
        case = Case(kind, trains="xb" if frozen else "xwb")
        case.check(FUNCTIONS[kind][frozen].apply(case.x, case.weight, case.bias, case.group))
    assert paths() == {PATHS[path].get("backend", "pipelined")}


@on_ranks(2)
@both
@pytest.mark.parametrize("subclassed", [False, True])
def test_a_frozen_function_ignores_a_weight_that_wants_a_gradient(kind, subclassed):
    case, function = Case(kind), FUNCTIONS[kind][True]
    with saved_tensors() as saved:
        out = (type("Mine", (function,), {}) if subclassed else function).apply(
            case.x, case.weight, case.bias, case.group
        )
    assert [tensor.data_ptr() for tensor in saved] == [case.weight.data_ptr()]
    case.trains = "xb"
    case.check(out)


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "trains", "recompute", "matmuls", "transfers"),
    [
        ("column", "xw", True, 2, 2),
        ("column", "xw", False, 2, 1),
        ("column", "xb", True, 1, 1),
        ("column", "w", True, 1, 1),
        ("column", "w", False, 1, 0),
        ("column", "b", True, 0, 0),
        ("row", "xw", True, 2, 1),
        ("row", "xb", True, 1, 1),
        ("row", "w", True, 1, 1),
        ("row", "b", True, 0, 0),
    ],
)
def test_backward_works_only_for_the_gradients_needed(kind, trains, recompute, matmuls, transfers):
    mc2.turbo_config.update(all_gather_recomputation=recompute, chunks=1)
    case = Case(kind, trains=trains)
    out = case.forward()
    with Trace() as trace:
        out.backward(case.grad)
    case.check_gradients()
    assert (trace.flops, len(trace.sent)) == (matmuls * 24 * 8 * 6, transfers)


@on_ranks(4)
@pytest.mark.parametrize(("recompute", "shards"), [(True, 1), (False, 4)])
def test_recomputation_decides_what_is_saved(recompute, shards):
    case = Case("column")
    with mc2.turbo_config.override(all_gather_recomputation=recompute), saved_tensors() as saved:
        case.forward()
    assert sum(t.untyped_storage().nbytes() for t in saved) == case.weight.nbytes + shards * case.x.nbytes


@on_ranks(2)
@both
def test_backward_follows_the_settings_of_its_forward(kind):
    case = Case(kind)
    with mc2.turbo_config.override(backend="reference", all_gather_recomputation=False):
        out = case.forward()
    case.check(out)
    assert paths() == {"reference"}


@on_ranks(2)
@both
@pytest.mark.parametrize("zero_out", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accumulation_fusion_lands_on_the_real_parameter_under_hooks_that_copy(kind, zero_out, dtype):
    case = Case(kind, dtype=dtype)
    weight = case.weight
    weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, zero_out
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            out = case.forward(gradient_accumulation_fusion=True)
        out.backward(case.grad)
    assert_same(weight.main_grad, 1 + 2 * case.weight_grad)
    assert weight.grad_added_to_main_grad
    assert weight.grad is not None  # Megatron's DDP hook needs one
    assert not zero_out or not weight.grad.any()


@on_ranks(2)
@both
def test_accumulation_fusion_outside_megatrons_ddp(kind):
    case = Case(kind)
    case.weight.main_grad = torch.zeros_like(case.weight)
    case.forward(gradient_accumulation_fusion=True).backward(case.grad)
    assert_same(case.weight.main_grad, case.weight_grad)
    assert case.weight.grad is None
    for trains in ("xb", "xwb"):  # with no main_grad at all
        case = Case(kind, trains=trains)
        case.check(case.forward(gradient_accumulation_fusion=True))


@on_ranks(2)
@both
@pytest.mark.parametrize("trains", ["xw", "x"])
def test_a_weight_changed_before_backward_is_autograds_error(kind, trains):
    case = Case(kind, trains=trains)
    out = case.forward()
    with torch.no_grad():
        case.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.grad)


@on_ranks(2)
@both
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("middle", [(), (3,)])
def test_the_output_can_be_changed_in_place(kind, path, middle):
    mc2.turbo_config.update(**PATHS[path])
    case = Case(kind, middle=middle, bias=False)
    out = case.forward()
    assert out._base is None  # Megatron's pipeline frees only outputs that are not views
    out.mul_(2).backward(case.grad)
    case.check_gradients(times=2)


@on_ranks(2)
@both
@pytest.mark.parametrize("path", PATHS)
def test_autocast_gives_the_dtype_of_f_linear(kind, path):
    mc2.turbo_config.update(**PATHS[path])
    case = Case(kind)
    with torch.autocast(device().type, torch.bfloat16):
        out = case.forward()
    assert out.dtype == torch.bfloat16
    case.check(out)
    assert case.x.grad.dtype == case.weight.grad.dtype == case.bias.grad.dtype == torch.float32

    case = Case(kind)
    out = case.forward()
    with torch.autocast(device().type, torch.bfloat16):
        case.check(out)


@on_ranks(2)
@both
def test_it_stays_fused_in_every_autograd_mode(kind):
    for mode in (torch.inference_mode, torch.no_grad):
        case = Case(kind, rows=5, k=64)
        with mode():
            assert_same(case.forward(), case.expected)
    for reentrant in (True, False):
        case = Case(kind)
        case.check(checkpoint(lambda x, case=case: case.forward(), case.x, use_reentrant=reentrant))
    case = Case(kind)
    out = case.forward()
    for _ in range(2):
        out.backward(case.grad, retain_graph=True)
    case.check_gradients(times=2)
    assert paths() == {"pipelined"}


@on_ranks(2)
@both
def test_a_temporary_weight_is_freed_by_backward(kind):
    case = Case(kind)
    parameter, case.weight = case.weight, case.weight * 1
    temporary = weakref.ref(case.weight)
    out = case.forward(gradient_accumulation_fusion=True)
    case.weight = parameter
    case.check(out)
    gc.collect()
    assert temporary() is None


@on_ranks(4)
@both
def test_a_subgroup_is_used(kind):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for settings in PATHS.values():
        with mc2.turbo_config.override(**settings):
            Case(kind, group=group, seed=dist.get_rank() % 2).check()


@on_ranks(2)
@both
def test_a_recipe_of_one_ingredient_is_saved_in_place_of_the_input(kind):
    case = Case(kind, trains="wb")
    negated = -case.x
    options = LinearOptions(COLUMN if kind == "column" else ROW, parallel_context(case.group))
    with saved_tensors() as saved:
        out = linear(case.x, case.weight, case.bias, options, recomputation=Recomputation(torch.neg, (negated,)))
    assert [tensor.data_ptr() for tensor in saved] == [case.weight.data_ptr(), negated.data_ptr()]
    case.check(out)

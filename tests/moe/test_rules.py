"""mc2 takes an MoE layer only if it knows all that it would skip: the options, the code and the parameters."""

import dataclasses
import types
from unittest import mock

import pytest
import torch

import mc2
from mc2.core.modules import call_as
from mc2.layers.experts import grouped, moe_options
from tests.support import models, moe
from tests.support.models import assert_agree
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron

# What MindSpeed and MindSpeed-LLM copy into the config: their true defaults, and the flags of their usual MoE jobs.
COPIED = {
    **{
        "moe_zero_memory": "disable",
        "moe_model_type": "megatron_moe",
        "te_gmm_mode": "compatible",
        "use_gmm_fp8": True,
    },
    **{"moe_adaptive_recompute_activation_scale": 2.0, "moe_train_capacity_factor": 1.0, "expert_interval": 1},
    **{"balanced_moe_hot_expert_num": 3, "trans_hot_expert_group_num": 3, "pipe_experts_multi_data": 1},
    **{"expert_placement_freq": 50, "fine_grained_expert_placement_thre": 0.08, "moe_upcycling_granularity": 1},
    **{"shared_expert_gate_output_dimension": 1, "shared_expert_gate": True, "n_shared_experts": 1, "num_experts": 8},
    **{"moe_permutation_async_comm": True, "moe_permute_fusion": True, "moe_tp_extend_ep": True, "mc2_moe": True},
    **{"use_fused_moe_token_permute_and_unpermute": True, "balanced_moe_experts": False, "moe_fb_overlap": False},
}


@dataclasses.dataclass
class Future:
    moe_rounding: str = "nearest"
    moe_sorts_tokens: bool = True
    expert_lanes: list = dataclasses.field(default_factory=list)
    attention_lanes: int = 1


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        ({}, False),
        (COPIED, False),
        ({"attention_lanes": 2, "moe_copied_flag": None}, False),
        ({"moe_rounding": "down"}, True),
        ({"moe_sorts_tokens": False}, True),
        ({"expert_lanes": [2]}, True),
        ({"moe_copied_flag": True}, True),
        ({"moe_router_pads_in_a_new_way": 16}, True),
        ({"balanced_moe_experts": True}, True),
    ],
)
def test_an_unknown_option_is_refused_once_it_leaves_its_default(change, is_refused):
    vars(config := Future()).update(change)
    expected = f"{next(iter(change))} is set, and mc2 does not know that option" if is_refused else None
    assert (moe_options.layer_refusal(config), moe_options.experts_refusal(config)) == (expected, expected)


def test_an_option_of_the_dispatcher_does_not_keep_adapters_from_grouped_experts():
    config = types.SimpleNamespace(moe_expert_capacity_factor=1.0, moe_enable_deepep=True, moe_token_drop_policy="x")
    assert moe_options.experts_refusal(config) is None
    assert "caps or pads" in moe_options.layer_refusal(config)


def reason_it_is_left(layer):
    mc2.disable()
    stock = moe.results(layer, x := moe.tokens(layer))
    mc2.enable()
    mc2.report(reset=True)
    assert_agree(moe.results(layer, x), stock, tolerance=0)
    ((backend, reason),) = {(entry.backend, entry.reason) for entry in mc2.report() if entry.layer == "experts"}
    assert backend == "megatron"
    return reason


def doubled(function):
    def call(*args, **kwargs):
        out = function(*args, **kwargs)
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    return call


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", moe.KINDS[:3])
def test_what_mc2_would_skip_leaves_the_layer_to_megatron(kind):
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(kind))
    experts, dispatcher = layer.experts, layer.token_dispatcher
    last = "token_combine" if hasattr(dispatcher, "token_combine") else "token_unpermutation"
    changes = [
        (mock.patch.object(layer.config, "moe_new", True, create=True), "moe_new is set"),
        (mock.patch.object(dispatcher, last, doubled(getattr(dispatcher, last))), f"{__name__} has changed the MoE"),
        (mock.patch.object(type(experts), "__call__", doubled(torch.nn.Module.__call__)), "a __call__ of their own"),
    ]
    if kind != "sequential":
        holder = experts.linear_fc2 if kind == "te" else experts
        bias = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        changes += [
            (mock.patch.object(experts.config, "moe_new", True, create=True), "moe_new is set"),
            (mock.patch.object(type(holder), "forward", doubled(type(holder).forward)), "has changed the experts"),
            (mock.patch.dict(holder._parameters, bias0=bias), "does not know: bias0"),
        ]
    for index, (change, reason) in enumerate(changes):
        with change:
            assert reason in reason_it_is_left(layer)
            assert index < 3 or not grouped.is_grouped(experts)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("owner", ["a base", "the patched class", "a subclass"])
def test_each_call_around_the_layer_runs_once_whoever_makes_the_transfers(owner):
    from megatron.core.transformer.moe.moe_layer import BaseMoELayer

    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build())
    expected, _ = layer(x := moe.tokens(layer))
    base = type("Base", (BaseMoELayer.__bases__[0],), {})
    layer.__class__ = subclass = type("Subclass", (type(layer), base), {})
    cls = {"a base": base, "the patched class": BaseMoELayer, "a subclass": subclass}[owner]
    with mock.patch.object(cls, "__call__", doubled(lambda self, x: super(cls, self).__call__(x))):
        for takes, backend in ((True, "pipelined"), (False, "megatron")):
            mc2.enable(moe=takes)
            torch.testing.assert_close(layer(x)[0], 2 * expected)
            assert {entry.backend for entry in mc2.report(reset=True) if entry.layer == "experts"} == {backend}
        mc2.disable()


def test_another_forward_runs_inside_the_modules_own_call():
    module = type("Doubling", (torch.nn.Identity,), {"__call__": doubled(torch.nn.Module.__call__)})()
    assert (call_as(module, lambda x: x + 1, 2), module(2)) == (6, 4)

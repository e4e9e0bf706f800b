"""An MoE layer against stock Megatron's."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from tests.support import models, moe, strict_transport
from tests.support.models import Trainer, assert_agree
from tests.support.pool import on_ranks
from tests.support.timeline import exposed, timeline

pytestmark = pytest.mark.megatron
PLANS = [
    {},
    {"schedule": "collective", "chunks": 1},
    {"schedule": "collective", "chunks": 3},
    {"schedule": "chunked", "chunks": 8},
]


class _HostReads(torch.overrides.TorchFunctionMode):
    """What would wait for an accelerator."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("cpu", "item", "nonzero", "masked_select", "__bool__", "__int__", "__index__"):
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def stock_and_fused(layer, x, plans=PLANS, **options):
    mc2.disable()
    with moe.uneven_collectives():
        stock = moe.results(layer, x, **options)
    mc2.enable()
    for plan in plans:
        mc2.report(reset=True)
        with mc2.turbo_config.override(**plan), strict_transport.installed() as transport:
            assert_agree(moe.results(layer, x, **options), stock)
            transport.check()
        assert "experts_all_to_all" in {entry.operation for entry in mc2.report()}, mc2.report()


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", moe.KINDS)
def test_any_routing_gives_stocks_results_on_a_strict_transport(kind):
    models.start(tp=1, ep=2)
    # Free; every token to rank 0, so that rank 1 receives nothing; every token to the last expert of each rank.
    for favoured in ((), (0, 1), (3, 7)):
        layer = moe.layer_of(moe.build(kind))
        moe.favour(layer, favoured)
        stock_and_fused(layer, moe.tokens(layer, length=(1, 13)[dist.get_rank()]))


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize("kind", ["sequential", "grouped"])
@pytest.mark.parametrize(("tp", "ep", "etp", "experts"), [(1, 4, 1, 4), (2, 4, 1, 8), (2, 2, 2, 6)])
def test_it_holds_in_every_layout_with_a_shared_expert(kind, tp, ep, etp, experts):
    models.start(tp=tp, ep=ep, etp=etp)
    for overlap, favoured in ((False, ()), (True, (0, 1))):
        shared = {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_overlap": overlap}
        layer = moe.layer_of(moe.build(kind, num_moe_experts=experts, **shared))
        moe.favour(layer, favoured)
        stock_and_fused(layer, moe.tokens(layer), [{"check": 1}, {"schedule": "collective", "chunks": 4}])


@on_ranks(4, cpu_only=True)
def test_the_sequence_dispatcher_of_megatron_0_12():
    pytest.importorskip("megatron.core.transformer.moe.legacy_a2a_token_dispatcher")
    models.start(tp=2, ep=2, etp=2)
    layer = moe.layer_of(moe.build("grouped", moe_token_dispatcher_type="alltoall_seq"))
    stock_and_fused(layer, moe.tokens(layer))


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", ["sequential", "grouped", "te"])
def test_options_that_change_the_experts(kind):
    models.start(tp=1, ep=2)
    recomputed = ["moe"] if kind == "sequential" else ["moe_act"]
    for options in (
        {"recompute_granularity": "selective", "recompute_modules": recomputed, "moe_grouped_gemm": True},
        {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
        {"gated_linear_unit": False, "moe_router_dtype": "fp64", "moe_router_topk": 5},
    ):
        layer = moe.layer_of(moe.build(kind, **options))
        # 0.16 asks TransformerEngine before it recomputes an activation.
        engine = dict.fromkeys(("activation_recompute_forward", "fp8_autocast"), mock.MagicMock())
        engine["FP8GlobalStateManager"] = mock.Mock(is_fp8_enabled=bool)
        with mock.patch.multiple("megatron.core.tensor_parallel.random", create=True, **engine):
            stock_and_fused(layer, moe.tokens(layer), PLANS[2:3])


@on_ranks(2, cpu_only=True)
def test_grouped_experts_recompute_their_activation_without_transformer_engine_and_a_given_forward_stays():
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build("grouped"))
    stock = moe.results(layer, x := moe.tokens(layer))
    mc2.enable()
    layer.experts.activation_recompute = True
    assert_agree(moe.results(layer, x), stock)
    layer.forward = given = lambda x: "given"
    assert (layer(x), layer.forward) == ("given", given)


@on_ranks(2, cpu_only=True)
def test_one_ranks_trainable_expert_brings_all_ranks_to_backward():
    """Stock Megatron would hang."""
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build())
    x, name = moe.tokens(layer), "experts.local_experts.1.linear_fc1.weight"
    expected = moe.results(layer, x)[name]
    layer.requires_grad_(False).get_parameter(name).requires_grad_(dist.get_rank() == 1)
    mc2.enable(schedule="collective", chunks=4)
    with strict_transport.installed(patience=5):
        found = moe.results(layer, x, needs_input=False)
    assert dist.get_rank() == 0 or torch.allclose(found[name], expected, atol=1e-5)


@on_ranks(2)
@pytest.mark.parametrize("experts", [2, 8])
def test_there_is_work_behind_every_transfer_and_one_wait_for_the_device(experts):
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(num_moe_experts=experts))
    x = moe.tokens(layer).requires_grad_()
    mc2.enable(schedule="collective", chunks=2)
    with timeline() as forward, _HostReads() as reads:
        out, _ = layer(x)
    with timeline() as backward, reads:
        out.sum().backward()
    assert reads.names == ["cpu"]
    assert (exposed(forward), exposed(backward)) == ([0], [])  # the counts
    assert (forward.count("send5"), forward.count("send6")) == (1, 0)


@on_ranks(4)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sequential", {"gradient_accumulation_fusion": True}),
        ("grouped", {"gemm_gradient_accumulation_fusion": True}),
        ("te", {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}),
    ],
)
def test_a_model_trains_as_stock_under_ddp(kind, options):
    models.start(tp=2, ep=2)

    def train(gemm_gradient_accumulation_fusion=False, **options):
        biased = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
        model = moe.build(kind, num_layers=2, moe_shared_expert_intermediate_size=16, **biased, **options)
        for layer in model.decoder.layers:
            layer.mlp.experts.config.gemm_gradient_accumulation_fusion = gemm_gradient_accumulation_fusion
        found = Trainer(model, overlap=True, distributed_optimizer=True, late_gather=True).run(range(2))
        model.eval()
        with torch.inference_mode():
            found["evaluation"] = models.token_losses(model, models.tokens())
        return found | {"expert bias": moe.layer_of(model).router.expert_bias}

    stock = train(**{name: value for name, value in options.items() if "fusion" not in name})
    mc2.enable(schedule="collective", chunks=2)
    assert_agree(train(**options), stock)
    assert {(e.operation, e.direction) for e in mc2.report() if e.layer == "experts" and e.overlapped} == set(
        itertools.product(("all_to_all_experts", "experts_all_to_all"), ("forward", "backward"))
    )


@on_ranks(2)
def test_what_mc2_leaves_gives_stocks_bits_and_its_reason():
    def hook(layer):
        layer.experts.register_forward_hook(lambda *_: None)

    def subclass(layer):
        cls = type(layer)
        layer.__class__ = type("Own", (cls,), {"forward": lambda self, x: cls.forward(self, x)})

    for ep, options, change, reason in (
        (2, {}, lambda _: mc2.turbo_config.update(moe=False), "--no-mc2-moe"),
        (2, {"moe_expert_capacity_factor": 1.0}, id, "moe_expert_capacity_factor caps"),
        (2, {"moe_token_dispatcher_type": "allgather"}, id, "MoEAllGatherTokenDispatcher"),
        (2, {}, lambda layer: setattr(layer.config, "moe_alltoall_overlap_comm", True), "in its own way"),
        (2, {}, hook, "have a hook"),
        (2, {}, subclass, f"{__name__} has changed"),
        (1, {}, id, "the expert-parallel size is 1"),
    ):
        models.start(tp=1, ep=ep)
        mc2.disable()
        layer = moe.layer_of(moe.build(**options))
        with mc2.turbo_config.override():
            change(layer)
            stock = moe.results(layer, moe.tokens(layer))
            mc2.enable()
            assert_agree(moe.results(layer, moe.tokens(layer)), stock, tolerance=0)
        entries = [entry for entry in mc2.report(reset=True) if entry.layer == "experts"]
        assert [entry.direction for entry in entries] == ["forward"] * 2 + ["backward"] * 2  # dispatch and combine
        for entry in entries:
            assert (entry.operation, entry.backend, entry.bytes > 0) == ("moe", "megatron", ep > 1)
            assert reason in entry.reason

"""``--moe-permute-fusion``: mc2 sorts by the kernels behind Megatron's ``permute``, here the fake NPU's."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends.ascend import moe_operators
from mc2.moe import sorting
from mc2.ops import checking
from tests.support import fake_npu, models, moe, strict_transport
from tests.support.fake_npu import SCHEMA_VERSIONS
from tests.support.models import assert_agree
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron
PLANS = [("serial", 1), ("collective", 1), ("collective", 2), ("chunked", 3), ("collective", 8)]


class Indexing(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the sums by index that are as wide as the tokens."""

    sums = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.sums += operator.name() == "aten::index_add_" and args[0].shape[1:] == (models.HIDDEN,)
        return operator(*args, **kwargs or {})


def with_rows_reversed(operator, output):
    def wrong(*args, **options):
        results = operator(*args, **options)
        return tuple(x.flip(0) if i == output and x is not None else x for i, x in enumerate(results))

    return wrong


def stock_results(layer, x, **options):
    mc2.disable()
    with moe.uneven_collectives():
        return moe.results(layer, x, **options)


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(
    ("ep", "etp", "favoured"), [(4, 1, ()), (2, 2, ()), pytest.param(1, 2, (3, 4), marks=pytest.mark.slow)]
)
def test_every_plan_gives_stocks_results_by_one_kernel_each_way(ep, etp, favoured):
    models.start(tp=2, ep=ep, etp=etp)
    layer = moe.layer_of(moe.build())
    moe.favour(layer, favoured)
    stock = stock_results(layer, x := moe.tokens(layer))
    for number, (schedule, chunks) in enumerate(PLANS):
        mc2.enable(backend="ascend", schedule=schedule, chunks=chunks)
        with moe.sorting_kernels(layer, SCHEMA_VERSIONS[number % 2]) as fake:
            with strict_transport.installed() as transport, Indexing() as indexing:
                assert_agree(moe.results(layer, x), stock)
            transport.check()
        # The probabilities are sorted apart.
        assert fake.kernels == {"permute": 2, "permute_grad": 2, "unpermute": 1, "unpermute_grad": 1}
        assert indexing.sums == 0


@on_ranks(2, cpu_only=True)
def test_a_router_in_fp32_gets_its_gradient_though_the_16_bit_tokens_need_none():
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build("sequential", torch.bfloat16, moe_router_dtype="fp32", moe_aux_loss_coeff=0))
    stock = stock_results(layer, x := moe.tokens(layer), needs_input=False)
    mc2.enable(backend="ascend", schedule="collective", chunks=8)
    with moe.sorting_kernels(layer) as fake, fake_npu.AiCpu() as slow:
        assert_agree(moe.results(layer, x, needs_input=False), stock, tolerance=2e-2)
    assert stock["router.weight"].any() and fake.kernels["permute_grad"] == 1
    assert not {call for call in slow.calls if "sort" not in call}  # that one is the fake's own


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("case", ["fp64", "a token with no expert", "the first 910"])
def test_outside_the_operators_limits_a_rank_indexes_and_says_why(case):
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(moe_router_dtype="fp64" if case == "fp64" else None))
    kept = torch.arange(24)[:, None] >= (case == "a token with no expert" and dist.get_rank() == 0)
    # Stock counts on top-k rows for each token, so there the token only loses its probabilities.
    layer.router.register_forward_hook(lambda _, __, routes: (routes[0] * kept, routes[1]))
    stock = stock_results(layer, x := moe.tokens(layer))
    layer.router.register_forward_hook(lambda _, __, routes: (routes[0], routes[1] & kept))
    mc2.enable(backend="ascend", schedule="collective", chunks=2)
    soc = fake_npu.FIRST_910 if case == "the first 910" else fake_npu.A2
    with moe.sorting_kernels(layer, soc=soc) as fake, mock.patch.object(sorting, "warn_once") as warn:
        assert_agree(moe.results(layer, x), stock)
    reason = {"fp64": "not float64", "the first 910": "A2 or later"}.get(case, "every token" * (dist.get_rank() == 0))
    assert [reason in call.args[0] for call in warn.call_args_list] == [True] * bool(reason)
    assert bool(fake.kernels) == (reason == "")


@on_ranks(2, cpu_only=True)
def test_the_live_check_passes_right_kernels_and_stops_on_an_error_in_any():
    models.start(tp=2, ep=1, etp=2)
    layer = moe.layer_of(moe.build("sequential", torch.bfloat16, moe_router_topk=7))
    stock = stock_results(layer, x := moe.tokens(layer))
    mc2.enable(backend="ascend", schedule="collective", chunks=2, check=1)
    with moe.sorting_kernels(layer) as fake:
        assert_agree(moe.results(layer, x), stock, tolerance=2e-2)
        with torch.inference_mode():
            layer(x)
        for name, output, what in (
            ("npu_moe_token_permute_with_routing_map", 0, "sorted tokens"),
            ("npu_moe_token_permute_with_routing_map", 1, "sorted probabilities"),
            ("_npu_moe_token_unpermute_with_routing_map", 0, "sums"),
            ("npu_moe_token_unpermute_with_routing_map_grad", 0, "tokens' gradients"),
            ("npu_moe_token_permute_with_routing_map_grad", 0, "tokens' gradients"),
            ("npu_moe_token_permute_with_routing_map_grad", 1, "probabilities' gradients"),
        ):
            checking._checked.clear()
            wrong = mock.patch.object(fake, name, with_rows_reversed(getattr(fake, name), output))
            with wrong, pytest.raises(RuntimeError, match=f"differ from indexing in the {what}.*Drop --moe-permute"):
                layer(x)


@on_ranks(2, cpu_only=True)
def test_without_kernels_the_flag_is_refused_as_by_megatron():
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build())
    layer.config.moe_permute_fusion = True
    mc2.enable()
    with pytest.raises(ValueError, match="TE"):
        layer(moe.tokens(layer))


@pytest.mark.parametrize(
    ("dtype", "tokens", "experts", "top_k", "missing"),
    [
        (torch.float16, 2, 511, 511, 0),
        (torch.float32, 2, 512, 512, 0),
        (torch.float64, 2, 4, 2, 0),
        (torch.bfloat16, 2, 4, 2, 1),
    ],
)
def test_mc2_refuses_just_what_the_operator_does(dtype, tokens, experts, top_k, missing):
    x, routing_map = torch.ones(tokens, 4, dtype=dtype), (torch.arange(experts) < top_k).repeat(tokens, 1)
    routing_map[0, :missing] = False
    rows = int(routing_map.sum())
    many = torch.empty(16_777_215, 1, device="meta")
    with fake_npu.installed():
        refusal = moe_operators.sorting_refusal(x, routing_map.to(dtype), top_k, rows)
        assert "16,777,215" in moe_operators.sorting_refusal(many, many, 1, len(many))
    with fake_npu.installed() as fake, pytest.raises(fake_npu.Refused) if refusal else contextlib.nullcontext():
        fake.npu_moe_token_permute_with_routing_map(x, routing_map, num_out_tokens=rows)
    assert (refusal is None) == (top_k == 511)

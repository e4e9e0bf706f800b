"""Grouped experts on the vendor's operators, through the torch_npu double."""

import numpy as np
import pytest
import torch

import mc2
from mc2.backends import ascend_experts
from mc2.core.call import DISPATCH, SharedCall
from tests.support import models, moe, npu_double
from tests.support.models import assert_agree
from tests.support.npu_double import A2, A3, ASCEND_950, SCHEMA_VERSIONS
from tests.support.pool import on_ranks


def layer_within_the_limits(kind):
    models.start(tp=1, ep=8)
    options = {"hidden_size": 1024, "moe_ffn_hidden_size": 4, "num_moe_experts": 16, "moe_router_topk": 4}
    layer = moe.layer_of(moe.build(kind, torch.bfloat16, **options))
    return layer, moe.tokens(layer, length=200)


@on_ranks(8, cpu_only=True)
@pytest.mark.parametrize(("kind", "version"), [("grouped", SCHEMA_VERSIONS[0]), ("te", SCHEMA_VERSIONS[1])])
def test_the_operators_give_stocks_results_and_bind_to_the_real_schemas(kind, version):
    layer, x = layer_within_the_limits(kind)
    stock = moe.results(layer, x)
    mc2.enable(backend="ascend", check=1)
    with npu_double.installed(A3) as double, npu_double.behind_real_schemas(double, version):
        assert_agree(moe.results(layer, x), stock, tolerance=2e-2)
        assert double.calls == [("dispatch", True), ("combine", None)] * 2
        assert {entry.backend for entry in mc2.report(reset=True)} == {"ascend"}

        moe.favour(layer, range(4))  # six ranks receive nothing
        moe.results(layer, x)
        assert len(double.calls) == 4
        assert all("to receive 2 MB" in entry.reason for entry in mc2.report())


@on_ranks(8, cpu_only=True)
def test_what_only_one_rank_holds_or_trains_keeps_every_rank_from_the_operators():
    layer, x = layer_within_the_limits("grouped")
    mc2.enable(backend="ascend")
    layer.requires_grad_(False).experts.weight1.requires_grad_(torch.distributed.get_rank() == 2)
    with npu_double.installed(A3) as double:
        moe.results(layer, x, needs_input=False)
        assert {entry.reason for entry in mc2.report(reset=True)} == {"the ranks differ in which gradients they need"}
        moe.results(mc2.lora.inject(layer, targets="5.linear_fc2"), x)
        assert all("take no adapters" in entry.reason for entry in mc2.report()) and mc2.report()
    assert not double.calls


@on_ranks(8, cpu_only=True)
def test_the_check_catches_an_operator_that_groups_rows_otherwise():
    layer, x = layer_within_the_limits("grouped")
    mc2.enable(backend="ascend", check=2)
    with npu_double.installed(A3, fault="swap"), pytest.raises(RuntimeError, match="differs from the reference"):
        layer(x)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(("kind", "chunks"), [("grouped", 4), ("te", 2), ("te-stacked", 2)])
def test_an_a2_multiplies_each_stage_by_the_grouped_kernel(kind, chunks):
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(kind))
    moe.favour(layer, (0, 3))
    stock = moe.results(layer, x := moe.tokens(layer))
    mc2.enable(backend="ascend", schedule="collective", chunks=chunks)
    with npu_double.installed(A2) as double:
        assert_agree(moe.results(layer, x), stock)
    assert double.kernels["grouped_matmul"] == (4 * 6 if torch.distributed.get_rank() == 0 else 0)
    assert all("only for Atlas A3" in entry.reason for entry in mc2.report())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"world": 128, "local": 2, "top_k": 8, "k": 65535}, None),
        ({"soc": ASCEND_950}, "only for Atlas A3"),
        ({"dtype": torch.float32}, "not float32"),
        ({"world": 4}, "not 4"),
        ({"local": 33}, "32 experts a rank"),
        ({"world": 16, "local": 17}, "256 in all"),
        ({"n": 65536}, "65536 features"),
        ({"top_k": 1}, "not 1"),
        ({"top_k": 9}, "not 9"),
        ({"rows": 3}, "2 MB"),
    ],
)
def test_each_documented_limit_is_a_refusal(change, reason):
    given = {"soc": A3, "dtype": torch.float16, "world": 8, "local": 32, "k": 1024, "n": 8, "top_k": 2, "rows": 4}
    soc, dtype, world, local, k, n, top_k, rows = (given | change).values()
    call = SharedCall(op=DISPATCH, shards=(), k=k, n=n, dtype=dtype, device=None, group=None)
    with npu_double.installed(soc):
        refusal = ascend_experts.refusal(call, np.full((world, world, local), rows), top_k)
    assert refusal is None if reason is None else reason in refusal

"""Grouped experts on the vendor's operators, through the fake torch_npu."""

import contextlib
import io
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends import grouped
from mc2.backends.ascend import moe_operators
from mc2.backends.ascend.moe_operators import Form
from mc2.core.call import DISPATCH, SharedCall
from mc2.layers.experts.grouped import groups_of
from mc2.layers.hosts.megatron_rules import group_in
from mc2.moe import counts, routed
from mc2.ops import checking
from tests.support import fake_npu, models, moe, strict_transport
from tests.support.fake_npu import A2, A3, ASCEND_950, SCHEMA_VERSIONS
from tests.support.models import assert_agree
from tests.support.npu.torch_npu._fused import require_volume
from tests.support.pool import on_ranks
from tests.support.timeline import exposed_on_one_queue, timeline


def layer_within_the_limits(kind):
    """Those of ``an_a3``."""
    models.start(tp=1, ep=8)
    options = {"hidden_size": 64, "moe_ffn_hidden_size": 32, "num_moe_experts": 16, "moe_router_topk": 4}
    layer = moe.layer_of(moe.build(kind, torch.bfloat16, **options))
    return layer, moe.tokens(layer, length=100)


@contextlib.contextmanager
def an_a3(fault=None):
    with fake_npu.installed(A3, fault) as fake, fake_npu.small_volumes(fake):
        yield fake


def of_the_rows(field):
    return {getattr(entry, field) for entry in mc2.report(reset=True) if entry.layer == "experts"}


@on_ranks(8, cpu_only=True)
@pytest.mark.parametrize(("kind", "version"), [("grouped", SCHEMA_VERSIONS[0]), ("te", SCHEMA_VERSIONS[1])])
def test_the_operators_give_stocks_results_and_bind_to_the_real_schemas(kind, version):
    layer, x = layer_within_the_limits(kind)
    stock = moe.results(layer, x)
    mc2.enable(backend="ascend", check=1)
    with an_a3() as fake, fake_npu.behind_real_schemas(fake, version):
        assert_agree(moe.results(layer, x), stock, tolerance=2e-2)
        assert fake.calls == [("dispatch", True), ("combine", None)] * 2
        assert of_the_rows("backend") == {"ascend"}

        moe.favour(layer, range(4))  # six ranks receive nothing
        moe.results(layer, x)
        assert len(fake.calls) == 4
        assert of_the_rows("reason") == {"the MoE operators need 2 to 100 MB between each pair of ranks"}


@pytest.mark.slow
@on_ranks(8, cpu_only=True)
def test_the_operators_take_rows_that_the_sorting_kernels_give_them():
    layer, x = layer_within_the_limits("te")
    stock = moe.results(layer, x)
    mc2.enable(backend="ascend")
    with moe.sorting_kernels(layer, soc=A3) as fake, fake_npu.small_volumes(fake):
        assert_agree(moe.results(layer, x), stock, tolerance=2e-2)
    assert (len(fake.calls), fake.kernels["unpermute"], fake.kernels["permute_grad"]) == (4, 1, 2)


@on_ranks(8, cpu_only=True)
def test_a_profile_times_each_operators_grouped_matmul_alone(tmp_path):
    layer, x = layer_within_the_limits("grouped")
    mc2.enable(backend="ascend")
    spy = mock.patch.object(grouped, "product", wraps=grouped.product)
    with an_a3(), spy as product, contextlib.redirect_stdout(io.StringIO()) as printed, mc2.profile(tmp_path):
        moe.results(layer, x)
        product.reset_mock()
    if dist.get_rank() == 0:
        assert "matmul alone" in printed.getvalue()
        shapes = {(*matrices[0].shape, len(matrices)) for (_, matrices, *_), _ in product.call_args_list}
        assert shapes == {(64, 64, 2), (32, 64, 2), (64, 32, 2)}
        assert all(700 < len(call.args[0]) < 900 for call in product.call_args_list)  # 200 tokens choose 4 experts each


@on_ranks(8, cpu_only=True)
def test_what_only_one_rank_holds_or_trains_keeps_every_rank_from_the_operators():
    layer, x = layer_within_the_limits("grouped")
    mc2.enable(backend="ascend")
    layer.requires_grad_(False).experts.weight1.requires_grad_(torch.distributed.get_rank() == 2)
    with an_a3() as fake:
        moe.results(layer, x, needs_input=False)
        assert of_the_rows("reason") == {"the ranks differ in which gradients they need"}
        moe.results(mc2.lora.inject(layer, targets="5.linear_fc2"), x)
        assert of_the_rows("reason") == {"the MoE operators take no adapters, and no eight bits"}
    assert not fake.calls


@on_ranks(8, cpu_only=True)
def test_the_check_catches_each_wrong_result_of_the_operators_though_an_earlier_batch_fell_back():
    layer, x = layer_within_the_limits("grouped")
    mc2.enable(backend="ascend", check=1)
    checking._checked.clear()
    with an_a3("swap"), pytest.raises(RuntimeError, match="backend ascend differs"):
        layer(x[:1])
        layer(x)
    mc2.turbo_config.check = 9
    for name, result in (("npu_alltoallv_gmm", 0), ("npu_alltoallv_gmm", 2), ("npu_gmm_alltoallv", 0)):
        for backward in (False, True):
            with an_a3() as fake, pytest.raises(RuntimeError, match=r"backend ascend differs.*: on rank 3 [^;]*$"):
                setattr(fake, name, wrong_on_rank_3(getattr(fake, name), result, backward))
                moe.results(layer, x)


def wrong_on_rank_3(operator, result, backward):
    def call(*args, **options):
        results = operator(*args, **options)
        if options["trans_gmm_weight"] == backward and dist.get_rank() == 3:
            results[result].mul_(1.6)
        return results

    return call


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(("kind", "chunks"), [("grouped", 4), ("te", 2), ("te", 4), ("te-stacked", 2)])
def test_an_a2_multiplies_each_stage_by_the_grouped_kernel_which_copies_no_weight(kind, chunks):
    models.start(tp=1, ep=2)
    for dtype, tolerance, calls in ((torch.bfloat16, 2e-2, 4 * 6), (torch.float32, 1e-5, 0)):
        layer = moe.layer_of(moe.build(kind, dtype))
        moe.favour(layer, (0, 3))
        mc2.disable()
        stock = moe.results(layer, x := moe.tokens(layer))
        mc2.enable(backend="ascend", schedule="collective", chunks=chunks)
        with fake_npu.installed(A2) as fake:
            assert_agree(moe.results(layer, x), stock, tolerance)
        assert fake.kernels["grouped_matmul"] == (calls if dist.get_rank() == 0 else 0)
        assert fake.kernels["copy of a weight"] == 0
        assert of_the_rows("reason") == {"the MoE operators are documented only for Atlas A3"}


def test_the_grouped_kernel_gets_only_strides_that_cann_reads_rightly():
    """Experts of which some are quantized differ in layout. One row, or LoRA's rank of one, may have any stride."""
    torch.manual_seed(0)
    plain, transposed = torch.randn(4, 3).bfloat16(), torch.randn(3, 4).bfloat16().t()
    row, column = torch.randn(4, 1).bfloat16().t(), torch.randn(1, 4).bfloat16().t()
    with fake_npu.installed(A2) as fake:
        out = grouped.product(row, [plain, transposed], grouped.Groups([0, 1], torch.tensor([0, 1])), row.dtype)
        (grad,) = grouped.weight_gradients(column, plain, grouped.Groups([4], torch.tensor([4])), row.dtype)
    torch.testing.assert_close((out, grad), (row @ transposed, column.t() @ plain))
    assert +fake.kernels == {"grouped_matmul": 2}


@on_ranks(2, cpu_only=True)
def test_nothing_runs_on_the_ai_cpu():
    models.start(tp=2, ep=2)
    model = moe.build("grouped", torch.bfloat16)
    mc2.enable(backend="ascend", schedule="collective", chunks=2, fused_loss=True)
    with fake_npu.installed(A2), fake_npu.AiCpu() as slow:
        models.token_losses(model, models.tokens()).sum().backward()
        assert groups_of(torch.tensor([1, 2]), torch.device("cpu")).ends.tolist() == [1, 3]
        assert slow.calls == set()
        torch.arange(3).cumsum(0)
    assert slow.calls == {"cumsum of torch.int64"}
    assert {"word_embeddings", "experts", "loss"} <= {entry.layer for entry in mc2.report() if entry.overlapped}


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(("kind", "where"), [("sequential", "machines"), ("grouped", "machines"), ("te", "one queue")])
def test_across_a2_machines_or_on_one_queue_the_transfers_take_turns_and_each_has_work_behind_it(kind, where):
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(kind))
    stock = moe.results(layer, x := moe.tokens(layer, length=40))
    mc2.enable(backend="ascend", schedule="collective", chunks=4)
    cause = {
        "machines": mock.patch("socket.gethostname", return_value=f"node{dist.get_rank()}"),
        "one queue": mock.patch.object(counts, "has_one_queue", return_value=dist.get_rank() == 1),  # the other follows
    }
    with fake_npu.installed(A2), cause[where]:
        with mc2.turbo_config.override(check=1), strict_transport.installed() as transport:
            assert_agree(moe.results(layer, x), stock)
            transport.check()
        # The counts and the probabilities come first, and the probabilities' gradient last.
        for schedule, exposed in (("collective", [0, 1, 18]), ("chunked", [0, 1, 2, 9, 10, 17, 18])):
            mc2.report(reset=True)
            with mc2.turbo_config.override(schedule=schedule), timeline() as events:
                moe.results(layer, x)
            assert exposed_on_one_queue(events) == exposed
            assert sum(entry.calls for entry in mc2.report() if entry.bytes and not entry.overlapped) == len(exposed)


@on_ranks(4, cpu_only=True)
def test_taking_turns_holds_with_idle_ranks_split_experts_and_experts_that_checkpoint_themselves():
    from megatron.core.tensor_parallel import checkpoint

    models.start(tp=2, ep=2, etp=2)
    layer = moe.layer_of(moe.build(moe_shared_expert_intermediate_size=16))
    moe.favour(layer, (1, 2))
    with moe.uneven_collectives():
        stock = moe.results(layer, x := moe.tokens(layer))
    for expert in layer.experts.local_experts[2:] if dist.get_rank() < 2 else ():
        expert.forward = lambda *inputs, own=expert.forward: (checkpoint(lambda *i: own(*i)[0], False, *inputs), None)
    mc2.enable(backend="ascend", schedule="collective", chunks=4)
    with fake_npu.installed(A2), mock.patch("socket.gethostname", return_value=f"node{dist.get_rank() == 0}"):
        with strict_transport.installed() as transport:
            assert_agree(moe.results(layer, x), stock)
        transport.check()


@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize(("ep", "etp"), [(4, 1), (2, 2), (1, 2)])
def test_the_aiv_mode_of_one_rank_keeps_every_rank_to_one_communicator_at_a_time(ep, etp):
    models.start(tp=2, ep=ep, etp=etp)
    layer = moe.layer_of(mc2.lora.inject(moe.build(moe_shared_expert_intermediate_size=16), rank=2))
    for name, factor in layer.named_parameters():
        if "lora_B" in name:
            torch.nn.init.constant_(factor, 0.1)
    with moe.uneven_collectives():
        stock = moe.results(layer, x := moe.tokens(layer))
    mc2.enable(backend="ascend", schedule="collective", chunks=2)
    mode = {"HCCL_OP_EXPANSION_MODE": "AIV"} if dist.get_rank() % (ep * etp) == 1 else {}
    with fake_npu.installed(A2), mock.patch.dict(os.environ, mode):  # the fake refuses a second communicator there
        found = moe.results(layer, x)
    for results in (found, stock):  # as Megatron does after backward
        dist.all_reduce(results["shared_experts.linear_fc2.lora_B"], group=group_in({}))
    assert_agree(found, stock)
    entries = [entry for entry in mc2.report() if entry.layer in ("experts", "expert_tp")]
    assert {entry.overlapped for entry in entries} == {etp == 1}
    assert {"AIV" in entry.exposed_because for entry in entries} == {etp > 1}


@on_ranks(2, cpu_only=True)
def test_a_shared_experts_operators_never_meet_a_dispatch_on_their_own_communicator():
    from megatron.core import parallel_state

    models.start(tp=2, ep=2)
    sizes = {"hidden_size": 256, "moe_shared_expert_intermediate_size": 512}
    # As in a job that makes its own groups, one serves for both.
    with mock.patch.object(parallel_state, "_EXPERT_MODEL_PARALLEL_GROUP", group_in({})):
        layer = moe.layer_of(moe.build("sequential", torch.bfloat16, **sizes))
        stock = moe.results(layer, x := moe.tokens(layer))
        mc2.enable(backend="ascend", schedule="collective", chunks=2)
        with fake_npu.installed(A2) as fake:
            assert_agree(moe.results(layer, x), stock, tolerance=2e-2)
    assert fake.calls and not any(fake.transfers_beside)


def refusal(soc=A3, dtype=torch.float16, world=8, local=32, k=1024, width=1024, top_k=2, rows=32, obstacle=None):
    call = SharedCall(op=DISPATCH, shards=(), k=k, n=k, dtype=dtype, device=None, group=None)
    with fake_npu.installed(soc):
        table = np.broadcast_to(rows, (world, world, local))
        return moe_operators.refusal(call, table, Form(top_k, (2 * width, width), obstacle))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"world": 64, "local": 4, "top_k": 8, "k": 65535, "rows": 128, "width": 2048}, None),
        ({"rows": 800}, None),
        ({"soc": ASCEND_950}, "only for Atlas A3"),
        ({"soc": A2, "obstacle": "add a flag"}, "only for Atlas A3"),
        ({"dtype": torch.float32}, "not float32"),
        ({"world": 4}, "not 4"),
        ({"world": 128, "local": 2}, "not 128"),
        ({"local": 33}, "32 experts a rank"),
        ({"world": 16, "local": 17}, "256 in all"),
        ({"width": 32768}, "65536 features"),
        ({"top_k": 1}, "not 1"),
        ({"top_k": 9}, "not 9"),
        ({"rows": 31}, "each pair"),
        ({"rows": 801}, "each pair"),
        ({"width": 1023}, "each pair"),
        ({"k": 1, "width": 1, "rows": 2**18}, "52 million"),
    ],
)
def test_each_of_the_vendors_limits_is_a_refusal(change, reason):
    assert refusal(**change) is None if reason is None else reason in refusal(**change)


def test_a_table_is_admitted_just_when_every_ranks_four_calls_are():
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(60):
        k, width, mean = (int(2 ** random.uniform(*powers)) for powers in ((10, 13), (9, 13), (7, 12)))
        table = random.integers(mean // 2, 3 * mean // 2, (8, 8, 2))
        try:
            for rank in range(8):
                for input_width in (k, width, 2 * width):
                    require_volume(table[rank].ravel().tolist(), table[:, rank].ravel().tolist(), 8, input_width)
            outcomes.add(admitted := True)
        except fake_npu.Refused:
            outcomes.add(admitted := False)
        assert (refusal(local=2, k=k, width=width, rows=table) is None) == admitted
    assert outcomes == {True, False}


@on_ranks(8, cpu_only=True)
def test_the_advice_for_sequential_experts_names_the_flag_only_where_it_would_help():
    layer, x = layer_within_the_limits("sequential")
    mc2.enable(backend="ascend")
    for soc, has_mindspeed, advice in ((A3, False, "with MindSpeed"), (A3, True, "add --moe"), (A2, True, "Atlas A3")):
        with fake_npu.installed(soc), mock.patch.object(routed, "sys") as system, torch.no_grad():
            system.modules = ["mindspeed"] * has_mindspeed
            layer(x[:1])
        (reason,) = of_the_rows("reason")
        assert advice in reason and ("--moe-grouped-gemm" in reason) == (soc == A3 and has_mindspeed)

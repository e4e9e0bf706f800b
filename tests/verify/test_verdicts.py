"""Each of mc2 verify's checks can fail. The faults go into torch and the vendor's operators, as a cluster's would."""

import math
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import mc2
from mc2.autograd import loss
from mc2.verify.checks import CHECKS, Setup
from mc2.verify.verdicts import judge
from tests.support import fake_npu, models
from tests.support.pool import on_ranks

NAMED = {check.name: check for check in CHECKS}
WITH_TRANSFERS = [check.name for check in CHECKS if check.operations]


def verdict(name, in_pieces=False, dtype=torch.float32, hidden=64):
    models.start(ep=2, etp=1)
    text = torch.frombuffer(bytearray(__doc__.encode()), dtype=torch.uint8)
    return judge(NAMED[name], Setup(torch.device("cpu"), dtype, hidden, 14, 1, text), in_pieces)


def on_the_operators(name):
    with mc2.turbo_config.override(backend="ascend"):
        return verdict(name, dtype=torch.bfloat16, hidden=512)


class WrongPiece(TorchDispatchMode):
    """On rank 1, spoils the last row of each matmul of an odd size. Stock's linears make none."""

    def __init__(self, factor, lookups=False):
        super().__init__()
        self.factor, self.lookups = factor, lookups

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if operator.overloadpacket is torch.ops.aten.mm and dist.get_rank() == 1 and any(n % 8 for n in out.shape):
            out[-1] *= self.factor
        if operator is torch.ops.aten.index_select.out and dist.get_rank() == 1 and self.lookups:
            out *= self.factor  # any one row may be another rank's token
        return out


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_every_check_finds_one_wrong_row_of_a_piece_on_one_rank():
    for name in WITH_TRANSFERS:
        with WrongPiece(1.1, lookups=name == "embedding"):
            found = verdict(name, in_pieces=True)
        assert (name, found.result, found.why[:8]) == (name, "FAILED", "mismatch"), name
        assert verdict(name, in_pieces=True).result == "ok"
    with WrongPiece(math.nan):
        assert verdict("GPT", in_pieces=True).difference == math.inf


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_result_of_the_embedding_and_the_fused_loss_is_compared(dtype):
    def too_large(owner, name):
        stock = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: stock(*args) * 1.2)

    def wrong_loss(*args, stock=loss._combine):
        losses, softmax = stock(*args)
        return losses.index_fill(0, torch.tensor([5]), 1.0), softmax

    def overwriting(total, dim, rows, terms):
        return total.index_copy_(dim, rows, terms)

    for name, fault, where in (
        ("embedding", mock.patch.object(torch.Tensor, "index_add_", overwriting), "the embedding's gradient"),
        ("fused loss", mock.patch.object(loss, "_combine", wrong_loss), "a token's loss"),
        ("fused loss", too_large(loss, "_input_terms"), "input gradient"),
        ("fused loss", too_large(loss, "_weight_gradient"), "weight gradient"),
    ):
        with fault:
            found = verdict(name, dtype=dtype)
        assert (found.result, found.why[-len(where) :]) == ("FAILED", where)
        assert verdict(name, dtype=dtype).result == "ok"


@on_ranks(2, cpu_only=True)
def test_operators_that_swap_two_ranks_rows_are_found():
    for name in [name for name in WITH_TRANSFERS if NAMED[name].needs_operators and name != "all-reduce"]:
        with fake_npu.installed(fake_npu.ASCEND_950 if name == "fp8" else fake_npu.A2, fault="swap"):
            found = on_the_operators(name)
        assert (name, found.result, found.why[:8], found.path[:6]) == (name, "FAILED", "mismatch", "ascend")


@on_ranks(2, cpu_only=True)
def test_an_attention_kernel_that_ignores_the_scale_is_found():
    def unscaled(*args, scale, stock=F.scaled_dot_product_attention, **options):
        return stock(*args, **options)

    assert verdict("attention").result == "ok"
    with mock.patch.object(F, "scaled_dot_product_attention", unscaled):
        assert verdict("attention").result == "FAILED"


@on_ranks(2, cpu_only=True)
def test_a_kernel_that_overwrites_main_grad_is_found():
    kernels = types.SimpleNamespace(wgrad_gemm_accum_fp32=lambda x, grad, main_grad: main_grad.copy_(grad.t() @ x))
    assert verdict("main_grad", dtype=torch.bfloat16).result == "ok"
    sys.modules["fused_weight_gradient_mlp_cuda"] = kernels
    try:
        found = verdict("main_grad", dtype=torch.bfloat16)
    finally:
        del sys.modules["fused_weight_gradient_mlp_cuda"]
    assert (found.result, found.why.endswith("layer's weight gradient")) == ("FAILED", True)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("scale", ["x1_scale", "x2_scale"])
def test_an_operator_that_reads_a_neighbours_int8_scale_is_found(scale):
    with fake_npu.installed() as fake:
        scatter = fake.npu_mm_reduce_scatter_base
        fake.npu_mm_reduce_scatter_base = lambda *args, **options: scatter(
            *args, **{name: value.roll(1) if name == scale else value for name, value in options.items()}
        )
        found = on_the_operators("int8")
    assert (found.result, found.why.endswith("the row layer's output")) == ("FAILED", True)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize(("factors", "where"), [((2, 2), "in the output"), ((1, 1.01), "differ between ranks")])
def test_an_all_reduce_that_is_wrong_or_differs_between_ranks_is_found(factors, where):
    with fake_npu.installed() as fake:
        operator = fake.npu_mm_all_reduce_base
        fake.npu_mm_all_reduce_base = lambda *args: operator(*args) * factors[dist.get_rank()]
        found = on_the_operators("all-reduce")
    assert (found.result, found.why.endswith(where)) == ("FAILED", True)


@on_ranks(2, cpu_only=True)
def test_a_check_that_misses_its_path_says_so():
    with fake_npu.installed(fake_npu.A3):
        all_reduce = on_the_operators("all-reduce")
        assert on_the_operators("linears").result == "ok"
        int8 = on_the_operators("int8")  # its backward, in 16 bits, does reach the operators
    assert (all_reduce.result, "A2" in all_reduce.why) == ("fell back", True)
    assert (int8.result, "16-bit mode" in int8.why, "ascend" in int8.path) == ("fell back", True, True)

    report = mc2.report
    for change, why in (
        ({"path": "pipelined (collective x1)"}, "not cut into pieces"),
        ({"backend": "megatron"}, "not fused"),
        ({"operation": "all_gather"}, "not fused: no all_gather_matmul"),
    ):

        def changed(change=change, **_):
            return [types.SimpleNamespace(**entry._asdict() | vars(entry) | change) for entry in report()]

        with mock.patch.object(mc2, "report", changed):
            found = verdict("linears", in_pieces=True)
        assert (found.result, found.why[: len(why)]) == ("FAILED", why)

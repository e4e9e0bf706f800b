"""``precision="fp8"`` on an MoE's experts and its dispatch."""

import math

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.autograd.grouped import grouped_linear
from mc2.autograd.precision import FP8
from mc2.backends.grouped import Groups
from mc2.layers.experts.grouped import groups_of
from tests.support import fake_npu, in_fp8, models, moe, strict_transport
from tests.support.models import assert_agree
from tests.support.pool import on_ranks
from tests.support.unsharded import Trace, saved_tensors

pytestmark = pytest.mark.megatron


@on_ranks(1, cpu_only=True)
@pytest.mark.parametrize("by_kernel", [False, True])
def test_each_grouped_product_is_that_of_the_rounded_operands(by_kernel):
    torch.manual_seed(0)
    counts, dtype = [5, 0, 7], torch.bfloat16 if by_kernel else torch.float32
    x, weights, grad = (torch.randn(shape).to(dtype) for shape in ((12, 8), (3, 8, 6), (12, 6)))
    weights *= torch.tensor([1, 100, 1e-3]).view(3, 1, 1)
    rows, grads = (in_fp8.rounded(*pair).split(counts) for pair in ((x, "e4m3"), (grad, "e5m2")))
    matrices = [in_fp8.rounded(weight, "e4m3") for weight in weights]
    expected = {f"weight {i}": rows[i].t() @ grads[i] for i in range(3)}
    for i in (0, 2):
        expected |= {f"out {i}": rows[i] @ matrices[i], f"x {i}": grads[i] @ matrices[i].t()}

    mc2.turbo_config.backend = "ascend" if by_kernel else "auto"
    groups = Groups(counts, torch.tensor(counts).cumsum(0) if by_kernel else None)
    with fake_npu.installed(fake_npu.ASCEND_950) as fake, fake_npu.behind_real_schemas(fake, "2.13.0"):
        with saved_tensors() as saved:
            out = grouped_linear(x.requires_grad_(), weights.requires_grad_().unbind(), groups, precision=FP8)
        out.backward(grad)
    found = {f"weight {i}": weights.grad[i] for i in range(3)}
    for i in (0, 2):
        found |= {f"out {i}": out.detach().split(counts)[i], f"x {i}": x.grad.split(counts)[i]}
    assert_agree(found, expected, 1e-2 if by_kernel else 1e-6)
    assert (saved[0].nbytes, fake.kernels["fp8 grouped_matmul"]) == (x.numel(), 3 * by_kernel)


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", moe.KINDS)
def test_an_eight_bit_dispatch_changes_nothing_beyond_the_experts_own_cast(kind):
    models.start(tp=1, ep=2)
    for favoured in ((), (0, 1)):  # with the second, six experts and one whole rank are idle
        layer = moe.layer_of(moe.build(kind))
        moe.favour(layer, favoured)
        x = moe.tokens(layer, length=(1, 13)[dist.get_rank()])
        mc2.disable()
        full = moe.results(layer, x)
        mc2.enable(precision="fp8", moe=False)
        expected = moe.results(layer, x)
        assert 5e-3 < models.relative_error(expected["output"], full["output"]) < 0.15
        for plan in ({"check": 1}, {"schedule": "collective", "chunks": 3}):
            with mc2.turbo_config.override(moe=True, **plan), strict_transport.installed():
                assert_agree(moe.results(layer, x), expected, tolerance=2e-3)  # the least values round apart


@on_ranks(2)
def test_the_dispatch_takes_half_of_bf16s_bytes_and_the_combine_all():
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build(dtype=torch.bfloat16, hidden_size=256))
    sent = {}
    for precision in ("full", "fp8"):
        mc2.enable(precision=precision)
        with Trace() as trace:
            moe.results(layer, moe.tokens(layer))
        sent[precision] = [tensor.nbytes for tensor in trace.sent if tensor.dim() == 2][1:]  # after the counts
    (dispatch, combine, *_), narrow = sent["full"], sent["fp8"]
    assert sent["full"] == [dispatch, combine] * 2
    assert narrow == [narrow[0], dispatch // 2, combine] * 2
    assert (narrow[0] + narrow[1]) / dispatch <= 0.52


@on_ranks(2)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_overflow_in_backward_reaches_the_other_ranks_experts(bad):
    models.start(tp=1, ep=2)
    mc2.enable(precision="fp8")
    layer = moe.layer_of(moe.build())
    moe.favour(layer, (0, 4))
    out, _ = layer(moe.tokens(layer))
    grad = torch.ones_like(out)
    grad[0, 0, 0] = bad if dist.get_rank() == 0 else 1
    out.backward(grad)
    assert not layer.experts.local_experts[0].linear_fc1.weight.grad.isfinite().any()


@on_ranks(2, cpu_only=True)
def test_grouped_experts_with_arithmetic_of_their_own_keep_it():
    models.start(tp=1, ep=2)
    layer = moe.layer_of(moe.build("grouped"))
    layer.config.qat_scheme = layer.experts.config.qat_scheme = "w4a16-mxfp4-moe-only"
    stock = moe.results(layer, moe.tokens(layer))
    mc2.enable(precision="fp8")
    assert_agree(moe.results(layer, moe.tokens(layer)), stock, tolerance=0)


def test_the_kernel_does_not_read_counts_that_are_on_the_device():
    mc2.turbo_config.backend = "ascend"
    x, weights = torch.ones(3, 4, dtype=torch.bfloat16), torch.ones(2, 4, 4, dtype=torch.bfloat16)
    counts = torch.tensor([1, 2])
    counts.tolist = lambda: pytest.fail("the CPU waited for the device")
    with fake_npu.installed(fake_npu.ASCEND_950):
        out = grouped_linear(x, weights.requires_grad_().unbind(), groups_of(counts, x.device), precision=FP8)
        out.sum().backward()
    assert weights.grad[:, 0, 0].tolist() == [1, 2]


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("overlapped", [True, False])
def test_the_experts_of_the_first_and_last_layers_stay_wide_if_the_config_asks(overlapped):
    models.start(tp=1, ep=2)
    model = models.build("moe", first_last_layers_bf16=True)
    mc2.enable(moe=overlapped)
    full = models.gradients(model, models.tokens())
    mc2.enable(precision="fp8")
    models.assert_agree(models.gradients(model, models.tokens()), full, 0)

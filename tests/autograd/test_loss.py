import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mc2
from mc2.backends.exchange import Exchange
from tests.support import strict_transport
from tests.support.models import relative_error
from tests.support.pool import device, on_ranks
from tests.support.timeline import exposed, timeline

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Case:
    """One rank's operands, and the unsharded float64 results."""

    def __init__(self, dtype=torch.float32, trains="xw", length=6, middle=(2,), hidden=8, words=19, group=None):
        self.group, self.trains, world = group, trains, dist.get_world_size(group)
        generator = torch.Generator().manual_seed(0)
        tokens = (length * world, *middle)
        self.whole_x = torch.randn(*tokens, hidden, generator=generator).to(device(), dtype)
        self.whole_weight = (torch.randn(words * world, hidden, generator=generator) / 2).to(device(), dtype)
        self.labels = torch.randint(words * world, tokens, generator=generator).to(device())
        self.grad = torch.randn(tokens, generator=generator).to(device())
        for place, label in zip(self.labels.view(-1), (-100, words * world, 0, words * world - 1), strict=False):
            place.fill_(label)

    def own(self, whole):
        return whole.tensor_split(dist.get_world_size(self.group))[dist.get_rank(self.group)]

    def forward(self, function=mc2.linear_cross_entropy, **options):
        self.x = self.own(self.whole_x).detach().requires_grad_("x" in self.trains)
        self.weight = self.own(self.whole_weight).detach().requires_grad_("w" in self.trains)
        return function(self.x, self.weight, self.labels, group=self.group, **options)

    def expected(self):
        x, weight = (whole.double().clone().requires_grad_() for whole in (self.whole_x, self.whole_weight))
        logits, index = x @ weight.t(), self.labels.long().clamp(0, len(weight) - 1)
        # Megatron takes the largest logit for a label outside the vocabulary, with no gradient.
        target = torch.where(
            index == self.labels, logits.gather(-1, index[..., None])[..., 0], logits.detach().amax(-1)
        )
        losses = logits.logsumexp(-1) - target
        return losses.detach(), *map(self.own, torch.autograd.grad(losses, (x, weight), self.grad.double()))

    def check(self, losses=None, tolerance=None):
        losses = self.forward() if losses is None else losses
        assert (losses.shape, losses.dtype) == (self.labels.shape, torch.promote_types(self.x.dtype, torch.float32))
        losses.backward(self.grad.to(losses.dtype))
        results = {"loss": losses.detach(), "x": self.x.grad, "w": self.weight.grad}
        for (name, actual), expected in zip(results.items(), self.expected(), strict=True):
            if name == "loss" or name in self.trains:
                assert actual.shape == expected.shape
                assert relative_error(actual, expected) <= (tolerance or TOLERANCES[self.x.dtype]), name


@on_ranks(1, 2, 4, cpu_only=True)
def test_it_equals_unsharded_float64():
    for dtype in TOLERANCES:
        for trains in ("xw", "x", "w"):
            Case(dtype, trains).check()
    for shape in ({"middle": ()}, {"middle": (2, 3)}, {"length": 0}, {"middle": (0,)}, {"words": 1, "length": 9}):
        Case(**shape).check()
    case = Case()
    case.whole_x, case.whole_weight, case.grad, case.labels = (
        whole.transpose(0, 1).contiguous().transpose(0, 1)
        for whole in (case.whole_x, case.whole_weight, case.grad, case.labels.int())
    )
    case.check()


@on_ranks(2, 4, cpu_only=True)
def test_every_schedule_holds_on_a_strict_transport_and_passes_the_check():
    for schedule in ("collective", "direct", "chunked", "serial"):
        mc2.turbo_config.update(schedule=schedule, chunks=None if schedule == "serial" else 2, check=1)
        mc2.report(reset=True)
        with strict_transport.on("npu"):
            Case().check()
            Case(trains="x").check()
        first = mc2.report()[0]
        assert (first.operation, first.calls, schedule in first.path) == ("all_gather_cross_entropy", 2, True)


@on_ranks(2, cpu_only=True)
def test_the_check_finds_wrong_rows():
    mc2.turbo_config.update(schedule="collective", check=1)
    gather = Exchange.gather
    with (
        mock.patch.object(Exchange, "gather", lambda self, round_, mine, into: gather(self, round_, -mine, into)),
        pytest.raises(RuntimeError, match=r"all_gather_cross_entropy .* the gathered rows differ"),
    ):
        Case(trains="x", words=5).forward()


@on_ranks(2)
def test_only_the_statistics_travel_with_no_matmul_beside_them():
    mc2.turbo_config.update(schedule="collective", chunks=2)
    with timeline() as events:
        Case().forward().sum().backward()
    assert (exposed(events), "send3" in events, "send4" in events) == ([2], True, False)


@on_ranks(2)
def test_extreme_logits():
    large = Case()
    large.whole_x *= 300
    large.check(tolerance=1e-3)

    # Each label has nearly all the probability, so the gradients are tiny, and float16 needs its loss scale.
    for dtype in (torch.bfloat16, torch.float16):
        sure = Case(dtype, hidden=64, words=8)
        sure.labels.clamp_(0, 15)
        sure.whole_weight = torch.eye(16, 64).to(sure.whole_weight)
        sure.whole_x, sure.grad = sure.whole_weight[sure.labels] * 16, sure.grad * 2**16
        sure.forward().backward(sure.grad)
        for actual, expected in zip((sure.x.grad, sure.weight.grad), sure.expected()[1:], strict=True):
            assert relative_error(actual, expected) < TOLERANCES[dtype]

    # Equal logits: the sum of so many unnormalised rows would overflow float16.
    flat = Case(torch.float16, words=40000, length=2)
    flat.whole_x, flat.whole_weight = flat.whole_x * 0, flat.whole_weight + 2
    flat.check(tolerance=2e-2)


@on_ranks(2)
def test_a_nan_reaches_the_loss_on_every_rank():
    case = Case()
    case.whole_x[3, 1, 0] = torch.nan
    assert case.forward().isnan().nonzero().tolist() == [[3, 1]]
    case.whole_weight[-2, 0] = torch.nan
    assert case.forward().isnan().all()


@on_ranks(2)
def test_the_modes_of_autograd():
    case = Case()
    with torch.autocast(device().type, torch.bfloat16):
        losses = case.forward()
    assert mc2.report()[0].dtype == "bfloat16"
    case.check(losses, TOLERANCES[torch.bfloat16])
    case.check(case.forward(torch.compile(mc2.linear_cross_entropy, backend="eager")).mul_(1))

    losses = case.forward()
    once, again = (torch.autograd.grad(losses.sum(), (case.x, case.weight), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, once, again))
    case.weight.detach().mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses.sum().backward()

    matmuls = []
    for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with mode(), timeline() as events:
            losses = case.forward()
        assert relative_error(losses.detach(), case.expected()[0]) < 1e-5
        matmuls.append(events.count("mm"))
    assert matmuls[0] == 2 * matmuls[1] == 2 * matmuls[2]


@on_ranks(2)
def test_main_grad_is_filled_under_saved_tensor_hooks():
    case = Case(torch.bfloat16)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        losses = case.forward(gradient_accumulation_fusion=True)
    weight = case.weight
    weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight, dtype=torch.float32), False
    weight.zero_out_wgrad = True
    losses.backward(case.grad)
    assert relative_error(weight.main_grad - 1, case.expected()[2]) < TOLERANCES[torch.bfloat16]
    assert weight.grad_added_to_main_grad
    assert not weight.grad.any()


@on_ranks(2)
@pytest.mark.parametrize("backend", ["pipelined", "reference"])
def test_it_never_holds_all_the_logits_and_never_reads_a_value(backend):
    names, sizes = set(), []

    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            names.add(func.name().partition(".")[0].removeprefix("aten::"))
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    mc2.turbo_config.backend = backend
    case = Case(length=32, hidden=4, words=256)
    with Seen():
        case.forward().backward(case.grad)
    assert max(sizes) == 128 * 256 // 8
    assert not names & {"_local_scalar_dense", "nonzero", "masked_select", "index_put_", "equal"}


@on_ranks(2)
def test_bad_arguments_fail_before_anything_is_sent():
    case = Case()
    case.forward()
    x, weight, labels = case.x, case.weight, case.labels
    for arguments, error, message in (
        ((x, weight, case.own(labels)), ValueError, r"whole sequence, sequence first: shape \(12, 2\)"),
        ((x, weight, labels.t()), ValueError, "sequence first"),
        ((x, weight, labels.float()), TypeError, "integer token ids"),
        ((x, weight.half(), labels), TypeError, "one real dtype"),
        ((x, weight.t(), labels), ValueError, "cannot multiply"),
        ((x, weight[:0], labels), ValueError, "no rows"),
    ):
        with timeline() as events, pytest.raises(error, match=message):
            mc2.linear_cross_entropy(*arguments, group=None)
        assert not events

import pytest
import torch
import torch.distributed as dist

from mc2.autograd.loss import NO_WORD, Head
from mc2.autograd.passes import COLUMN, LinearOptions
from mc2.layers.logits import LogitsLeftOutByFusedLoss
from mc2.ops.operands import parallel_context
from tests.support.models import relative_error
from tests.support.pool import device, on_ranks

TOLERANCES = {torch.float64: 1e-12, torch.float16: 4e-3, torch.bfloat16: 3e-2}
CHANGES = [
    lambda logits: logits * -0.4,
    lambda logits: torch.tanh(logits * 2 / 3) * 3,
    lambda logits: (torch.tanh(logits / 30) * 30)[:-1, :, :].contiguous(),
    lambda logits: logits[2:5] / 2,
]


def own(whole):
    return whole.chunk(dist.get_world_size())[dist.get_rank()]


def operands(dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device(), dtype) for shape in ((12, 2, 8), (40, 8))]


def left_out(x, weight, words=None):
    return LogitsLeftOutByFusedLoss(x, weight, LinearOptions(COLUMN, parallel_context(None), False), Head(words))


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("words", [40, 33])
def test_the_loss_argmax_and_gradients_are_those_of_the_changed_logits(words):
    for dtype, tolerance in TOLERANCES.items():
        for change in CHANGES[words < 40 :]:  # a negative scale would make the padding the likeliest
            whole = [operand.double().requires_grad_() for operand in operands(dtype)]
            logits = change((whole[0] @ whole[1].t()).masked_fill(torch.arange(40) >= words, NO_WORD))
            labels = torch.arange(2 * len(logits)).view(-1, 2) * 7 % words
            expected = logits.logsumexp(-1) - logits.gather(-1, labels[..., None].clone())[..., 0]
            grad = torch.linspace(-1, 2, labels.numel()).view_as(labels)
            grad[0, 0], labels[0, 0] = 0, -100  # masked, as in instruction tuning
            expected.backward(grad.double())

            ours = [own(operand).clone().requires_grad_() for operand in operands(dtype)]
            loss, argmax = change(left_out(*ours, words)).cross_entropy(labels, with_argmax=True)
            loss.backward(grad.to(loss.dtype))
            assert relative_error(loss.detach()[1:], expected.detach()[1:]) <= tolerance
            for actual, wanted in zip(ours, whole, strict=True):
                assert relative_error(actual.grad, own(wanted.grad)) <= tolerance
            assert dtype != torch.float64 or torch.equal(argmax, logits.argmax(-1))


@on_ranks(2)
def test_any_other_use_fails_by_name():
    logits = left_out(*operands(torch.float32))
    for use in (
        lambda: logits.float(),
        lambda: logits + 1,
        lambda: logits * torch.ones(1),
        lambda: torch.argmax(logits, -1),
        lambda: torch.tanh(torch.tanh(logits)),
        lambda: logits[0],
        lambda: logits[:, :1],
        lambda: logits[1:][1:],
    ):
        with pytest.raises((TypeError, AttributeError), match="LogitsLeftOutByFusedLoss"):
            use()
    with pytest.raises(ValueError, match=r"labels have shape \(1, 2\).*\(23, 2\)"):
        logits[1:].cross_entropy(torch.zeros(1, 2, dtype=torch.long, device=device()), with_argmax=False)

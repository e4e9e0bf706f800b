"""A second derivative is an error, and never a silent zero."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.autograd.sums import sum_gradient
from tests.support.pool import device, on_ranks
from tests.support.unsharded import Case, assert_same


def loss_of(case):
    labels = torch.zeros(case.expected.shape[:-1], dtype=torch.long, device=device())
    return mc2.linear_cross_entropy(case.x, case.weight, labels, group=None)


WORK = {
    "column": Case.forward,
    "row": Case.forward,
    "loss": loss_of,
    "sum": lambda case: sum_gradient(case.x, dist.group.WORLD) * case.weight.sum(),
}


@on_ranks(2)
@pytest.mark.parametrize("name", WORK)
def test_a_gradient_penalty_raises_however_it_is_differentiated(name):
    for differentiate in (lambda total, _: total.backward(), torch.autograd.grad):
        case = Case("row" if name == "row" else "column")
        (slope,) = torch.autograd.grad(WORK[name](case).sum(), case.x, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            differentiate(slope.square().sum() + case.weight.sum(), case.weight)


def test_no_function_relies_on_torchs_guard():
    unguarded = r"(?<!@first_order_only\n)    def backward\(ctx"
    files = Path(mc2.__file__).parent.rglob("*.py")
    assert [file.name for file in files if re.search(unguarded, file.read_text())] == ["first_order.py"]


@on_ranks(2)
def test_a_graph_that_is_never_differentiated_does_no_harm():
    case = Case("column")
    found = torch.autograd.grad(case.forward(), (case.x, case.weight), case.grad, create_graph=True)
    assert_same(found[0], case.x_grad)
    assert_same(found[1], case.weight_grad)

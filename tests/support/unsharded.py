"""The right values: the same layer, unsharded, in float64.

Inputs are small integers, whose products are exact in every dtype at these sizes, so the tolerance is zero.
"""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import mc2
from tests.support.pool import device

LINEAR = {"column": mc2.column_parallel_linear, "row": mc2.row_parallel_linear}
FUNCTIONS = {
    "column": (mc2.ColumnSeqParallelLinear, mc2.ColumnSeqParallelLinearWithFrozenWeight),
    "row": (mc2.RowSeqParallelLinear, mc2.RowSeqParallelLinearWithFrozenWeight),
}


def integers(*shape, seed=0, density=1.0):
    """The same float64 values of -1, 0 and 1 on every rank."""
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randint(-1, 2, shape, generator=generator) * (torch.rand(shape, generator=generator) < density)
    ).double()


def assert_same(actual, expected):
    assert actual is not None
    torch.testing.assert_close(actual.detach().cpu().double(), expected.detach().cpu().double(), rtol=0, atol=0)


def paths():
    return {entry.backend for entry in mc2.report()}


class Case:
    """This rank's shards of one column or row layer. ``rows``, ``k`` and ``n`` are the sizes of a shard.

    ``rows`` may list each rank's.
    """

    def __init__(
        self, kind, rows=4, middle=(3,), k=8, n=6, dtype=torch.float32, trains="xwb", bias=True, group=None, seed=0
    ):
        self.kind, self.trains, self.dtype, self.group = kind, trains, dtype, group or dist.group.WORLD
        world, column = self.group.size(), kind == "column"
        self.sizes = rows if isinstance(rows, list) else None
        length = sum(rows) if self.sizes else rows * world
        full_k, full_n = (k, n * world) if column else (k * world, n)
        density = min(1.0, 64 / max(full_k, full_n, 1))
        self._x = integers(length, *middle, full_k, seed=seed).requires_grad_()
        self._weight = integers(full_n, full_k, seed=seed + 1, density=density).requires_grad_()
        self._bias = (integers(full_n, seed=seed + 2) + 2).requires_grad_() if bias else None
        self._grad = integers(length, *middle, full_n, seed=seed + 3)
        self._out = F.linear(self._x, self._weight, self._bias)
        self._out.backward(self._grad)

        self._dims = {"x": 0, "w": 0, "b": 0, "out": -1} if column else {"x": -1, "w": 1, "b": None, "out": 0}
        self.x, self.weight = self._leaf(self._x, "x"), self._leaf(self._weight, "w")
        self.bias = self._leaf(self._bias, "b") if bias else None
        self.grad = self._shard(self._grad, "out").to(device(), dtype)
        self.expected = self._shard(self._out, "out")
        self.x_grad, self.weight_grad = self._shard(self._x.grad, "x"), self._shard(self._weight.grad, "w")
        self.bias_grad = self._shard(self._grad, "out").flatten(0, -2).sum(0)  # a row layer's covers its own tokens

    def _shard(self, full, role):
        dim, full = self._dims[role], full.detach()
        if self.sizes and dim == 0 and role in ("x", "out"):
            return full.split(self.sizes)[self.group.rank()]
        return full if dim is None else full.tensor_split(self.group.size(), dim)[self.group.rank()].contiguous()

    def _leaf(self, full, role):
        return torch.nn.Parameter(self._shard(full, role).to(device(), self.dtype).clone(), role in self.trains)

    def forward(self, **options):
        return LINEAR[self.kind](self.x, self.weight, self.bias, group=self.group, sizes=self.sizes, **options)

    def check(self, out=None):
        out = self.forward() if out is None else out
        assert_same(out, self.expected)
        if out.requires_grad:
            out.backward(self.grad)
        self.check_gradients()

    def check_gradients(self, times=1):
        leaves = (self.x, self.weight, self.bias)
        for role, leaf, expected in zip("xwb", leaves, (self.x_grad, self.weight_grad, self.bias_grad), strict=True):
            if leaf is not None and role in self.trains:
                assert_same(leaf.grad, times * expected)
            elif leaf is not None:
                assert leaf.grad is None


class Trace(TorchDispatchMode):
    """Records the matmuls and transfers that reach torch's dispatcher, in order."""

    def __init__(self):
        super().__init__()
        self.events, self.flops, self.sent, self.shapes = [], 0, [], set()
        self.bytes_sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.name()
        if name.startswith(("aten::mm", "aten::addmm")):
            a, b = args[-2:] if "add" in name else args[:2]
            self.events.append("matmul")
            self.flops += a.shape[0] * a.shape[1] * b.shape[1]
        elif name.startswith("c10d::") and "recv" not in name:
            self.events.append("send")
            payload = args[1] if "base" in name else args[0]
            self.sent.append(payload[0] if isinstance(payload, list) else payload)
            stays = args[4][dist.ProcessGroup.unbox(args[2]).rank()] if "alltoall_base" in name and args[4] else 0
            self.bytes_sent += self.sent[-1][stays:].nbytes if stays else self.sent[-1].nbytes
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.shapes.add(tuple(result.shape))
        return result


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        yield saved


OPERATION = {"column": mc2.all_gather_matmul, "row": mc2.matmul_reduce_scatter}


def restride(tensor, choice):
    """The same values in another layout."""
    if choice == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if choice == "sliced":
        return torch.stack([tensor, tensor + 1], dim=-1)[..., 0]
    if choice == "offset":
        return torch.cat([tensor + 1, tensor])[len(tensor) :]
    return tensor


PATHS = {
    "auto": {},
    "reference": {"backend": "reference"},
    "direct": {"schedule": "direct", "chunks": 3},
    "collective": {"schedule": "collective", "chunks": 3},
    "chunked": {"schedule": "chunked", "chunks": 3},
}


def within_limits(kind, **changes):
    mc2.turbo_config.backend = "ascend"
    return Case(kind, **{"rows": 2, "middle": (2,), "k": 256, "n": 256, "dtype": torch.bfloat16, **changes})

"""Eight-bit layers, and their scheme written out in float64."""

import torch
import torch.nn.functional as F

import mc2
from tests.support import models
from tests.support.layers import layer_of
from tests.support.models import assert_agree
from tests.support.unsharded import Case


def rounded(rows, bits):
    scale = rows.abs().amax(-1, keepdim=True).clamp_min(1e-300) / (127 if bits == "int8" else 448)
    return ((rows / scale).round() if bits == "int8" else (rows / scale).to(torch.float8_e4m3fn).double()) * scale


class QuantizedCase(Case):
    """Random values, with a zero token, an outlier and a zero channel."""

    def __init__(self, kind, bits, config=None, **options):
        super().__init__(kind, trains="xb", group=models.start(), **options)
        torch.manual_seed(0)
        x, weight = (torch.randn(whole.shape).to(self.dtype).double() for whole in (self._x, self._weight))
        x[0, 0], x[1, 0, 0], weight[1] = 0, 2048, 0
        self.x, self.weight = self._leaf(x, "x"), self._leaf(weight, "w")
        self.layer = mc2.quantize(layer_of(self, config), bits)
        # A row layer's token is spread over the ranks, and each part has its own scale.
        parts = x.chunk(1 if kind == "column" else self.group.size(), -1)
        if self.layer.sequence_parallel and (kind, bits) != ("row", "fp8"):
            x = torch.cat([rounded(part, bits) for part in parts], -1)
        weight = rounded(weight, bits)
        self._out, self._x_grad = F.linear(x, weight, self._bias), self._grad @ weight
        self.expected, self.x_grad = self._shard(self._out, "out"), self._shard(self._x_grad, "x")

    def check(self, tolerance=1e-5):
        out, _ = self.layer(self.x)
        out.backward(self.grad)
        assert out.dtype == self.dtype
        # Token by token, so that the outlier's hides no other.
        rows = (dict(enumerate(tensor.detach().flatten(0, -2))) for tensor in (out, self.expected))
        assert_agree(*rows, tolerance)
        assert_agree({"x": self.x.grad, "b": self.bias.grad}, {"x": self.x_grad, "b": self.bias_grad}, tolerance)

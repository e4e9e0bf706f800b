"""Eight-bit layers, and their scheme written out in float64."""

from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

import mc2
from mc2.layers.eight_bit_weight import EightBitWeight
from mc2.layers.model_layers import group_of, parallel_linears
from tests.support import models
from tests.support.layers import layer_of
from tests.support.models import assert_agree
from tests.support.unsharded import Case


def rounded(rows, bits):
    scale = rows.abs().amax(-1, keepdim=True).clamp_min(1e-300) / (127 if bits == "int8" else 448)
    return ((rows / scale).round() if bits == "int8" else (rows / scale).to(torch.float8_e4m3fn).double()) * scale


def gradients_and_reference(model, wide, bits):
    """Those of a quantized model, and of its unquantized twin ``wide`` on Megatron's code, which must be the same.

    The twin gets its weights rounded here, and the error of rounding each input that the scheme rounds. That error is
    taken from the model's own input, because a last bit of difference could round the other way.
    """
    inputs, stock = {}, EightBitWeight.rows

    def rows(part, x, op, group, backward):
        if not backward:
            inputs[part._layer] = x.detach().clone()
        return stock(part, x, op, group, backward)

    with mock.patch.object(EightBitWeight, "rows", rows):
        found = models.gradients(model, models.tokens())
    layers = {linear.name: linear.layer for linear in parallel_linears(model)}
    for linear in parallel_linears(wide):
        if not (linear.is_tied or linear.layer.weight.requires_grad):
            _round_like(linear, inputs.get(layers[linear.name]), bits)
    mc2.disable()
    expected = models.gradients(wide, models.tokens())
    mc2.enable()
    return found, expected


def _round_like(linear, x, bits):
    from megatron.core import tensor_parallel as stock

    layer, weight = linear.layer, linear.layer.weight.data
    if linear.is_column or (group := group_of(layer)).size() == 1:
        weight.copy_(rounded(weight, bits))
    else:  # one scale for the whole of a channel
        dist.all_gather(parts := [torch.empty_like(weight) for _ in range(group.size())], weight, group)
        weight.copy_(rounded(torch.cat(parts, 1), bits).chunk(group.size(), 1)[group.rank()])
    transfers = layer.sequence_parallel and not layer.explicit_expert_comm
    if not transfers or (bits == "fp8" and not linear.is_column):
        return

    def add_error(_, args, result):
        error = (rounded(x, bits).to(x) - x).view_as(args[0])
        if linear.is_column:
            return result[0] + stock.gather_from_sequence_parallel_region(error) @ weight.t(), result[1]
        return result[0] + stock.reduce_scatter_to_sequence_parallel_region(error @ weight.t()), result[1]

    layer.register_forward_hook(add_error)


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

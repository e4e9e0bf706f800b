"""A fingerprint follows a tensor's values, and neither the layout nor the kind of experts."""

import pytest

import mc2
from mc2.layers.model_layers import parallel_linears, shard_of
from mc2.lora import base_check
from tests.support import adapters, models, moe
from tests.support.pool import on_ranks

pytestmark = pytest.mark.megatron


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("bits", [None, "int8", "fp8"])
@pytest.mark.parametrize("kind", ["sequential", "grouped"])
def test_each_linear_fits_its_whole_weight_and_no_other(kind, bits):
    for layout in ({"tp": 2}, {"tp": 1, "ep": 2}):
        models.start(**layout)
        model, wholes = moe.build(kind).requires_grad_(False), {}
        for linear in parallel_linears(model, with_grouped=True):
            if not linear.is_tied:
                whole = adapters.seeded(linear.name, (linear.layer.output_size, linear.layer.input_size))
                linear.layer.weight.copy_(shard_of(whole, int(not linear.is_column), linear))
                wholes[f"{linear.name}.weight"] = whole
        found = base_check.fingerprints(mc2.quantize(model, bits) if bits else model, without=set())
        assert sum(".local_experts." in key for key in found) == 16
        for key, whole in wholes.items():
            assert found[key].fits(list(whole.chunk(2))), key
            assert not found[key].fits([whole * 1.001]), key

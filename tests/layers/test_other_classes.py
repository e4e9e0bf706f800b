"""What a subclass or another package adds to a layer still happens, with mc2 enabled and with parts attached."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import mc2
from mc2.core.log import logger
from mc2.layers.model_layers import parallel_linears
from tests.support import models
from tests.support.adapters import RANK, fill
from tests.support.layers import layer_of
from tests.support.pool import on_ranks
from tests.support.specs import norm_layer
from tests.support.unsharded import Case, assert_same, integers, paths

pytestmark = pytest.mark.megatron
both = pytest.mark.parametrize("kind", ["column", "row"])


def with_class(layer, style):
    """The layer, as an instance of a subclass that doubles its input."""
    from megatron.core import tensor_parallel
    from megatron.core.tensor_parallel import layers

    base = type(layer)

    class BySuper(base):
        def forward(self, input_):
            return super().forward(2 * input_)

    class ByName(base):
        def forward(self, input_):
            return base.forward(self, 2 * input_)

    class ByItself(base):
        def forward(self, input_):
            if base is layers.RowParallelLinear:
                return 2 * tensor_parallel.reduce_scatter_to_sequence_parallel_region(
                    input_ @ self.weight.t().float()
                ), None
            return 2 * tensor_parallel.gather_from_sequence_parallel_region(input_) @ self.weight.t().float(), None

    layer.__class__ = {"super": BySuper, "name": ByName, "itself": ByItself}[style]
    return layer


def adapt(layer, case):
    """The update's share of the whole output."""
    (linear,) = parallel_linears(mc2.lora.inject(layer, rank=RANK, targets="*"))
    a, b = integers(RANK, layer.input_size, seed=7), integers(layer.output_size, RANK, seed=8)
    fill(linear, {"lora_A": a, "lora_B": b})
    return case._shard(F.linear(case._x, b @ a), "out")


@on_ranks(2)
@both
@pytest.mark.parametrize("style", ["super", "name", "itself"])
@pytest.mark.parametrize("enabled", [True, False])
def test_a_subclass_with_its_own_forward_is_adapted_once_even_through_forward(kind, style, enabled):
    case = Case(kind, bias=False, trains="", group=models.start())
    layer = with_class(layer_of(case), style)
    subclass, update = type(layer), adapt(layer, case)
    mc2.enable() if enabled else None
    expected = 2 * case.expected + update * (1 if style == "itself" else 2)
    assert_same(layer(case.x)[0], expected)
    assert_same(layer.forward(case.x)[0], expected)
    assert type(mc2.lora.merge(layer)) is subclass


@on_ranks(2)
@both
@pytest.mark.parametrize("style", ["super", "name"])
@pytest.mark.parametrize("enabled", [True, False])
def test_a_quantized_subclass_keeps_its_forward(kind, style, enabled):
    case = Case(kind, bias=False, trains="", group=models.start())
    layer = mc2.quantize(with_class(layer_of(case), style))
    mc2.enable() if enabled else None
    torch.testing.assert_close(layer(case.x)[0].cpu().double(), 2 * case.expected, rtol=0, atol=1e-5)


@on_ranks(2)
@both
def test_a_quantized_subclass_that_multiplies_by_itself_is_stopped(kind):
    case = Case(kind, bias=False, trains="", group=models.start())
    layer = mc2.quantize(with_class(layer_of(case), "itself"))
    with pytest.raises(TypeError, match="ByItself multiplies by itself"):
        layer(case.x)


@on_ranks(2)
@pytest.mark.parametrize("style", ["norm", "gathers", "splits", "twice"])
def test_an_adapter_around_a_subclass_gives_what_the_merged_weight_gives(style):
    from megatron.core import tensor_parallel

    case = Case("row" if style == "splits" else "column", trains="", group=models.start())
    layer, x = layer_of(case), case.x
    if style in ("gathers", "splits"):
        options = {"gather_output": True} if style == "gathers" else {"input_is_parallel": False}
        layer, x = layer_of(case, {"sequence_parallel": False}, **options), case._x.to(case.x)
    elif style == "norm":
        layer = norm_layer(case)

    class Subclass(type(layer)):
        def forward(self, input_):
            if style == "twice":
                return super().forward(input_)[0] + super().forward(input_, torch.ones_like(self.weight))[0], None
            if style == "norm":
                return tensor_parallel.gather_from_sequence_parallel_region(
                    self.normalize(input_)
                ) @ self.weight.t(), None
            if style == "gathers":
                return tensor_parallel.gather_from_tensor_model_parallel_region(input_ @ self.weight.t()), None
            part = tensor_parallel.scatter_to_tensor_model_parallel_region(input_) @ self.weight.t()
            return tensor_parallel.reduce_from_tensor_model_parallel_region(part), None

    layer.__class__ = Subclass
    adapt(layer, case)
    mc2.enable()
    torch.testing.assert_close(layer(x)[0], mc2.lora.merge(layer)(x)[0], rtol=1e-5, atol=1e-4)


@on_ranks(2)
@both
def test_a_subclass_may_call_the_matmul_through_megatrons_class(kind):
    case = Case(kind, bias=False, group=models.start())
    layer = layer_of(case)
    if not hasattr(base := type(layer), "_forward_impl"):
        pytest.skip("this Megatron assigns the matmul anew in every forward")
    layer.__class__ = type(
        "Mine", (base,), {"_forward_impl": lambda self, **given: 2 * base._forward_impl(self, **given)}
    )
    mc2.enable()
    assert_same(layer(case.x)[0], 2 * case.expected)


@on_ranks(2)
def test_a_wrapper_that_is_put_around_the_row_forward_later_leaves_it_fused():
    from megatron.core.tensor_parallel import RowParallelLinear

    case = Case("row", bias=False, group=models.start())
    mc2.enable()
    inner = RowParallelLinear.forward
    with mock.patch.object(RowParallelLinear, "forward", lambda layer, input_: inner(layer, 2 * input_)):
        assert_same(layer_of(case)(case.x)[0], 2 * case.expected)
    assert paths() == {"pipelined"}


@on_ranks(2)
def test_a_subclass_that_multiplies_in_slices_is_adapted_once():
    case = Case("column", bias=False, trains="", group=models.start())
    layer = layer_of(case)

    class Sliced(type(layer)):
        def forward(self, input_):
            from megatron.core.tensor_parallel import layers

            self._forward_impl = layers.linear_with_frozen_weight
            options = {"bias": None, "gradient_accumulation_fusion": False, "allreduce_dgrad": False}
            slices = [
                self._forward_impl(input=input_, weight=w, sequence_parallel=True, **options)
                for w in self.weight.chunk(2)
            ]
            return torch.cat(slices, -1), None

    layer.__class__ = Sliced
    update = adapt(layer, case)
    mc2.enable()
    assert_same(layer(case.x)[0], case.expected + update)
    assert mc2.report().fused_calls == 2


@on_ranks(2)
def test_a_wrapper_that_was_put_around_the_row_forward_earlier_still_runs():
    from megatron.core.tensor_parallel import RowParallelLinear

    case, stock = Case("row", bias=False, group=models.start()), RowParallelLinear.forward
    doubled = functools.wraps(stock)(lambda layer, input_: stock(layer, 2 * input_))
    with mock.patch.object(RowParallelLinear, "forward", doubled):
        mc2.enable()
        out, _ = layer_of(case)(case.x)
        mc2.disable()
    assert_same(out, 2 * case.expected)
    assert "another package has replaced" in mc2.report().summary


@on_ranks(2)
@both
def test_a_wrapper_around_one_layers_matmul_runs_and_the_adapter_is_applied_once(kind):
    from megatron.core.tensor_parallel import RowParallelLinear

    if not hasattr(RowParallelLinear, "_forward_impl"):
        pytest.skip("this Megatron assigns the matmul anew in every forward")
    case = Case(kind, bias=False, trains="", group=models.start())
    update = adapt(layer := layer_of(case), case)
    mc2.enable()
    inner = layer._forward_impl
    layer._forward_impl = lambda **arguments: 2 * inner(**arguments)
    assert_same(layer(case.x)[0], 2 * case.expected + update)


@on_ranks(2)
@both
def test_a_copy_of_an_adapted_layer_has_its_own_factors(kind):
    case = Case(kind, bias=False, trains="", group=models.start())
    update = adapt(layer := layer_of(case), case)
    twin = copy.deepcopy(layer, {id(case.group): case.group})
    torch.nn.init.zeros_(layer.lora_B)
    assert_same(twin(case.x)[0], case.expected + update)
    assert_same(mc2.lora.merge(twin)(case.x)[0], case.expected + update)
    assert_same(layer(case.x)[0], case.expected)


@on_ranks(2)
@both
def test_layers_built_before_the_collector_was_frozen_are_fused(kind):
    case = Case(kind, group=models.start())
    layer = layer_of(case)
    gc.freeze()
    mc2.enable()
    case.check(layer(case.x)[0])
    assert paths() == {"pipelined"}


def with_unknown_linears(*slots):
    models.start()
    model = models.build("llama", num_layers=1).requires_grad_(False)
    for parent in list(model.modules()):
        for slot in parent._modules.keys() & slots:
            setattr(parent, slot, type("TELinear", (torch.nn.Linear,), {})(2, 2).requires_grad_(False))
    return model


@on_ranks(1)
def test_quantize_refuses_a_model_of_which_it_knows_only_the_output_layer():
    model = with_unknown_linears("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
    with pytest.raises(ValueError, match="--transformer-impl local"):
        mc2.quantize(model)
    assert model.output_layer.weight.dtype == torch.float32
    assert mc2.lora.inject(model, targets="output_layer").output_layer.lora_A.requires_grad


@on_ranks(1)
@pytest.mark.parametrize("change", ["quantize", "lora"])
def test_a_linear_that_is_skipped_is_named(change):
    model = with_unknown_linears("linear_fc1")
    with mock.patch.object(logger, "handle") as handle:
        mc2.quantize(model) if change == "quantize" else mc2.lora.inject(model, targets="*")
    assert f"mc2.{change} skips linear_fc1 where it is a TELinear" in handle.call_args.args[0].getMessage()


@on_ranks(1, cpu_only=True)
def test_the_default_spec_without_transformer_engine_names_the_flag():
    from megatron.core.models.gpt import gpt_layer_specs as specs

    if getattr(specs, "HAVE_TE", True):
        pytest.skip("TransformerEngine is installed, or this Megatron explains its absence itself")
    models.start()
    with pytest.raises(RuntimeError, match="Add --transformer-impl local"):
        specs.get_gpt_layer_with_transformer_engine_spec()
    with pytest.raises(RuntimeError, match="Add --transformer-impl local"):
        specs.get_gpt_decoder_block_spec(models.config(**models.MOE), use_transformer_engine=True)

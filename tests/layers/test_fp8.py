"""``precision="fp8"`` on the column and row linears."""

import argparse
import contextlib
import copy
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.autograd.weight_grad import weight_gradient
from mc2.backends import grouped, scaled
from mc2.backends.pieces import piece_of
from mc2.core import fp8
from tests.support import fake_mindspeed, fake_npu, in_fp8, models, strict_transport
from tests.support.layers import layer_of
from tests.support.models import Trainer, assert_agree
from tests.support.pool import on_ranks
from tests.support.timeline import exposed, timeline
from tests.support.unsharded import PATHS, Case, Trace, paths, saved_tensors

pytestmark = pytest.mark.megatron
KINDS = ("column", "row")


class Fp8Case(Case):
    """Random values with an outlier, and the float64 products of each rank's own rounded operands."""

    def __init__(self, kind, split=True, outlier=3000.0, **options):
        super().__init__(kind, group=models.start(), **{"bias": False, **options})
        world, column = self.group.size(), kind == "column"
        torch.manual_seed(0)
        x, weight, grad = (torch.randn(t.shape).to(self.dtype).double() for t in (self._x, self._weight, self._grad))
        x[-1, 0, -1] = float(torch.tensor(outlier, dtype=self.dtype))
        if not split:
            self._dims |= {"x": None} if column else {"out": None}
        self.x, self.weight = self._leaf(x, "x"), self._leaf(weight, "w")
        self.grad = self._shard(grad, "out").to(self.x)
        self.layer = layer_of(self, {"sequence_parallel": split and world > 1}, bias=False)

        x.requires_grad_(), weight.requires_grad_()
        if column:
            out = torch.cat([in_fp8.Linear.apply(x, part) for part in weight.chunk(world)], -1)
        else:
            out = sum(map(in_fp8.Linear.apply, x.chunk(world, -1), weight.chunk(world, 1)))
        out.backward(grad)
        self.right = {"out": self._shard(out, "out"), "x": self._shard(x.grad, "x"), "w": self._shard(weight.grad, "w")}

    def results(self):
        out, _ = self.layer(self.x)
        out.backward(self.grad)
        found = {"out": out.detach(), "x": self.x.grad, "w": getattr(self.weight, "main_grad", self.weight.grad)}
        return {name: value for name, value in found.items() if value is not None}

    def check(self, tolerance=1e-5):
        right = {name: value for name, value in self.right.items() if name in ("out", *self.trains)}
        assert_agree(self.results(), right, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "narrow"), [("e4m3", fp8.VALUES), ("e5m2", fp8.GRADIENTS)])
def test_a_cast_rounds_as_the_format_says_at_any_magnitude(dtype, name, narrow):
    generator = torch.Generator().manual_seed(0)
    for power in range(-14, 14, 3):
        for largest in (1.75, 1.7501, 1.0):  # at, just above and far from the top of the range
            x = torch.randn(50, 8, generator=generator).pow(5)
            x = (x / x.abs().max() * largest * 2.0**power).to(dtype)
            assert torch.equal(fp8.cast(x, narrow).to(torch.float64), in_fp8.rounded(x, name))
            again = fp8.cast(fp8.cast_rows(x[:1], narrow).to(torch.float32), narrow)
            assert torch.equal(again.to(torch.float64), in_fp8.rounded(x[:1], name))


@on_ranks(1, 2, 4)
def test_each_product_is_that_of_the_rounded_operands():
    for kind, split, trains, path in itertools.product(KINDS, (True, False), ("xw", "x", "w"), PATHS):
        mc2.enable(precision="fp8")
        with mc2.turbo_config.override(**PATHS[path], all_gather_recomputation=path != "chunked", check=1):
            Fp8Case(kind, split, trains=trains).check()
    assert "megatron" not in paths()
    assert ("FP8 saves only bytes" in mc2.report().summary) == (not torch.cuda.is_available())


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("kind", KINDS)
def test_it_overlaps_on_a_strict_transport_and_fills_main_grad(kind):
    mc2.enable(precision="fp8", schedule="collective", chunks=2)
    case = Fp8Case(kind, dtype=torch.bfloat16)
    case.layer.gradient_accumulation_fusion, case.weight.main_grad = True, torch.zeros(case.weight.shape)
    with strict_transport.on("cuda"):
        case.check(tolerance=1e-2)
    with timeline() as events:
        case.results()
    assert len(exposed(events)) == 1  # the gathered rows' scale


@on_ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_gathers_and_the_saved_input_take_half_of_bf16s_bytes(kind):
    counts = {}
    for precision in ("full", "fp8"):
        mc2.enable(precision=precision, schedule="collective")
        case = Fp8Case(kind, dtype=torch.bfloat16, rows=16, k=64, n=32)
        with Trace() as trace, saved_tensors() as saved:
            case.results()
        summed = 16 * 3 * 2 * (64 if kind == "column" else 32)  # the other rank's terms, which stay in bf16
        counts[precision] = trace.bytes_sent - summed, sum(t.nbytes for t in saved if t is not case.weight)
    for narrow, wide in zip(counts["fp8"], counts["full"], strict=True):
        assert 0.5 <= narrow / wide <= 0.52


@on_ranks(2)
def test_zeros_and_empty_shards_are_finite_and_a_nan_or_an_infinity_reaches_every_rank():
    mc2.enable(precision="fp8")
    for kind, dtype in itertools.product(KINDS, (torch.float32, torch.float16)):
        for name in ("x", "weight", "grad"):
            getattr(case := Fp8Case(kind, dtype=dtype, outlier=1), name).data.zero_()
            assert all(value.isfinite().all() for value in case.results().values())
        case = Fp8Case(kind, dtype=dtype, outlier=1)
        case.x, case.grad = case.x[:0].detach().requires_grad_(), case.grad[:0]
        assert not case.results()["w"].any()
        for bad, (name, result) in itertools.product((math.nan, -math.inf), (("x", "out"), ("grad", "x"))):
            tensor = getattr(case := Fp8Case(kind, dtype=dtype), name)
            tensor.data[0, 0, 0] = bad if dist.get_rank() == 1 else 0
            assert not case.results()[result].isfinite().any()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch has no scaled matmul on CPU")
@on_ranks(2, cpu_only=True)
def test_torchs_scaled_matmul_gives_the_same():
    """Its CPU kernel stands in for a GPU's, whose rules on sizes and strides are asserted here."""
    real, formats = torch._scaled_mm, set()

    def scaled_mm(a, b, *args, **options):
        assert a.is_contiguous() and b.t().is_contiguous() and len(b) % 16 == b.shape[1] % 16 == 0
        formats.add((a.dtype, b.dtype))
        return real(a, b, *args, **options)

    mc2.enable(precision="fp8", chunks=2)
    with mock.patch.object(scaled, "_has_scaled_mm", bool), mock.patch.object(torch, "_scaled_mm", scaled_mm):
        for kind, n in itertools.product(KINDS, (32, 6)):
            with mock.patch.object(torch, "mm", None) if n == 32 else contextlib.nullcontext():
                Fp8Case(kind, k=16, n=n).check()
        assert "only bytes" not in mc2.report().summary
    assert formats == {(fp8.VALUES, fp8.VALUES), (fp8.GRADIENTS, fp8.VALUES)}


@on_ranks(2, cpu_only=True)
def test_an_ascend_950_takes_its_fp8_operators_and_they_bind_to_the_real_schemas():
    mc2.enable(precision="fp8", backend="ascend", check=1)
    with fake_npu.installed(fake_npu.ASCEND_950) as fake, fake_npu.behind_real_schemas(fake, "2.13.0"):
        for kind, trains in itertools.product(KINDS, ("xw", "x")):
            Fp8Case(kind, dtype=torch.bfloat16, k=256, n=256, trains=trains).check(tolerance=1e-2)
        gather, scatter = ("fp8 gather", False), ("fp8 scatter", None)
        assert fake.calls == [gather, gather, scatter, scatter, ("fp8 gather", True), scatter, gather]
        assert fake.kernels["quant_matmul"] >= 3  # two weight gradients, and the input gradient that one hides
        for kind in KINDS:  # below the operators' least k
            Fp8Case(kind, dtype=torch.bfloat16).check(tolerance=1e-2)
        assert len(fake.calls) == 7
        assert "only bytes" not in mc2.report().summary


@on_ranks(2)
@fake_mindspeed.installed()
@pytest.mark.parametrize("spec", ["local", "mc2", "mindspeed"])
def test_a_model_keeps_its_output_layer_and_state_in_full_precision_and_recomputes_the_same_bits(spec):
    from mc2.spec import get_gpt_layer_spec

    def train(precision, **options):
        mc2.disable()  # so that no layer's name is noted as it is built
        made = {"local": lambda: None, "mc2": get_gpt_layer_spec, "mindspeed": fake_mindspeed.default_spec}[spec]()
        trainer = Trainer(models.build("gpt", spec=made, **options), overlap=True)
        mc2.enable(precision=precision)
        mc2.report(reset=True)
        found = trainer.run(range(2))
        assert {tensor.dtype for tensor in (*trainer.model.parameters(), *found.values())} == {torch.float32}
        return found

    for tp in (2, 1):
        models.start(tp=tp)
        full, narrow = train("full"), train("fp8")
        forward = [entry for entry in mc2.report() if entry.direction == "forward" and entry.operation != "all_gather"]
        wide = {entry.n for entry in forward if entry.dtype == "float32"}
        assert wide == {models.VOCABULARY // tp}
        assert 1e-5 < models.relative_error(narrow["step 1: loss 0"], full["step 1: loss 0"]) < 1e-2
        recomputed = train("fp8", recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
        assert_agree(recomputed, narrow, tolerance=0)


@on_ranks(2, cpu_only=True)
def test_an_untied_output_layer_adapters_and_eight_bit_weights_keep_their_own_precision():
    models.start()
    model = mc2.lora.inject(models.build("llama"))
    mc2.quantize(model.decoder.layers[0])
    mc2.enable(precision="fp8")
    models.gradients(model, models.tokens())
    found = {(e.layer, e.dtype) for e in mc2.report() if e.direction == "forward" and "matmul" in e.operation}
    linears = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
    assert found == {("", "float32"), *itertools.product(linears, ("float32 as int8", "float32 as e4m3"))}


@on_ranks(2, cpu_only=True)
def test_a_job_that_cannot_train_in_fp8_is_told_before_any_layer_runs():
    models.start()
    model = models.build()
    mc2.enable(precision="fp8")
    with fake_npu.installed(), mc2.turbo_config.override(backend="ascend"):
        for run in (lambda: models.token_losses(model, models.tokens()), Fp8Case("column").results):
            with pytest.raises(ValueError, match="Atlas A2 cannot hold FP8"):
                run()
    model.config.fp8 = "hybrid"
    with pytest.raises(ValueError, match="--fp8-format both"):
        models.token_losses(model, models.tokens())
    assert not mc2.report()
    for flags, message in (({"use_mc2": True, "fp8": "e4m3"}, "--fp8-format both"), ({}, "Add --use-mc2")):
        with pytest.raises(ValueError, match=message):
            mc2.initialize_cfg_from_args(argparse.Namespace(mc2_precision="fp8", **flags))


def test_fp16s_largest_values_stay_finite_and_its_infinity_does_not():
    x = torch.tensor([[65504.0, -63488.0, 61440.0]], dtype=torch.float16)
    for narrow, most in ((fp8.VALUES, 61440), (fp8.GRADIENTS, 57344)):
        assert fp8.cast(x, narrow).to(torch.float16).tolist() == [[most, -most, most]]
        assert fp8.cast(x * 2, narrow).to(torch.float16).isnan().all()


def test_the_kernels_add_to_main_grad_without_rounding_to_fp16():
    x, grad = (
        fp8.cast(torch.full((4096, 16), value), narrow) for value, narrow in ((1.0, fp8.VALUES), (32.0, fp8.GRADIENTS))
    )
    weight, groups = torch.zeros(16, 16), grouped.Groups([4096], torch.tensor([4096]))
    weight.main_grad = torch.zeros(16, 16)
    mc2.turbo_config.backend = "ascend"
    with fake_npu.installed(fake_npu.ASCEND_950) as fake, fake_npu.behind_real_schemas(fake, "2.13.0"):
        weight_gradient(x, grad, weight, torch.float16)
        grouped.accumulate(x, grad, groups, torch.float16, weight.main_grad[None])
    assert (fake.kernels["quant_matmul"], fake.kernels["fp8 grouped_matmul"]) == (1, 1)
    assert weight.main_grad.unique().tolist() == [2 * 4096 * 32]


def test_scattered_fp8_rows_are_joined_without_an_fp8_cat():
    """CANN documents none."""
    whole = torch.arange(6.0)[:, None].to(fp8.VALUES)
    with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
        assert piece_of((0, 1), (4, 2)).read(whole).float().flatten().tolist() == [0, 4, 5]
    assert cat.call_args.args[0][0].dtype == torch.int8


@on_ranks(2)
def test_an_empty_stage_runs_and_factors_of_any_name_stay_in_full_precision():
    from megatron.core.models.common.language_module.language_module import LanguageModule

    case = Fp8Case("column")
    model = object.__new__(LanguageModule)
    torch.nn.Module.__init__(model)
    model.config, model.forward = case.layer.config, lambda: "ran"
    mc2.enable(precision="fp8")
    assert copy.copy(model)() == "ran"
    model.lora_A = torch.nn.ModuleDict({"mine": case.layer})
    model()
    case.results()
    assert {entry.dtype for entry in mc2.report()} == {"float32"}


@on_ranks(2)
@pytest.mark.parametrize(("start", "end", "narrow_layers"), [(1, 1, 1), (2, 0, 1), (0, 1, 2)])
def test_the_first_and_last_layers_stay_wide_if_the_config_asks(start, end, narrow_layers):
    models.start()
    ends = {"num_layers_at_start_in_bf16": start, "num_layers_at_end_in_bf16": end}
    model = models.build(num_layers=3, first_last_layers_bf16=True, **ends)
    mc2.enable(precision="fp8")
    models.gradients(model, models.tokens())
    forward = [entry for entry in mc2.report() if entry.direction == "forward" and entry.dtype.endswith("e4m3")]
    assert sum(entry.calls for entry in forward) == 4 * narrow_layers


@on_ranks(1)
@pytest.mark.parametrize("option", [{"fp8_wgrad": False}, {"fp8_margin": 2}, {"fp8_recipe": "mxfp8"}])
def test_an_option_of_megatrons_own_fp8_is_refused(option):
    models.start()
    mc2.enable(precision="fp8")
    with pytest.raises(ValueError, match=f"{min(option)} is .* only Megatron's own --fp8-format"):
        models.token_losses(models.build(**option), models.tokens())


@on_ranks(1)
@pytest.mark.parametrize("precision", ["full", "fp8"])
def test_a_models_bases_are_still_called(precision):
    from megatron.core.transformer.module import MegatronModule

    models.start()
    mc2.enable(precision=precision)
    model, called = models.build(), []

    def noting(module, *args, **kwargs):
        called.append(module)
        return torch.nn.Module.__call__(module, *args, **kwargs)

    with mock.patch.object(MegatronModule, "__call__", noting, create=True):
        models.token_losses(model, models.tokens())
    assert model in called and model.decoder in called


@on_ranks(2)
def test_the_agreement_on_a_scale_is_in_the_report():
    mc2.enable(precision="fp8", chunks=2)
    Fp8Case("column").results()
    Fp8Case("row").results()
    assert [(e.direction, e.operation, e.calls) for e in mc2.report() if not e.overlapped] == [
        ("forward", "all_gather", 1),
        ("backward", "all_gather", 1),
    ]

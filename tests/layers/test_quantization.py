"""Eight-bit weights, against the scheme written out in float64."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

import mc2
from mc2.layers.model_layers import parallel_linears
from tests.support import fake_npu, models
from tests.support.adapters import adapted
from tests.support.fake_npu import A2, A3, ASCEND_950
from tests.support.layers import layer_of
from tests.support.models import Trainer, assert_agree, relative_error
from tests.support.pool import on_ranks
from tests.support.quantized import QuantizedCase, gradients_and_reference
from tests.support.specs import both_specs
from tests.support.unsharded import PATHS, Trace, paths, saved_tensors

pytestmark = pytest.mark.megatron
both = pytest.mark.parametrize("kind", ["column", "row"])
formats = pytest.mark.parametrize("bits", ["int8", "fp8"])


def dequantize(layer):
    return layer.weight.float() * layer.weight_scale[:, None]


def frozen(family="gpt", **options):
    return models.build(family, **options).requires_grad_(False)


def losses(model):
    return models.token_losses(model, models.tokens())


@on_ranks(1, 2, 3)
@both
@formats
@pytest.mark.parametrize("path", PATHS)
def test_output_and_gradients_follow_the_scheme(kind, bits, path):
    mc2.turbo_config.update(**PATHS[path], check=1)
    QuantizedCase(kind, bits, {"num_attention_heads": 6, "hidden_size": 36}, k=9).check()


@on_ranks(2)
@both
def test_without_sequence_parallelism(kind):
    case = QuantizedCase(kind, "int8", {"sequence_parallel": False})
    if kind == "column":
        shards = [torch.empty_like(case.x) for _ in range(2)]
        dist.all_gather(shards, case.x)
        case.x, case.x_grad = torch.cat(shards).detach().requires_grad_(), case._x_grad
    else:
        case.expected, case.grad, case.bias_grad = case._out, case._grad.to(case.x), case._grad.sum((0, 1))
    mc2.enable()
    case.check()


@on_ranks(2)
@formats
@pytest.mark.parametrize("path", PATHS)
def test_the_gather_moves_at_most_052_of_bf16s_bytes_and_nothing_wide_is_kept(bits, path):
    mc2.enable(**PATHS[path])
    case = QuantizedCase("column", bits, k=128, dtype=torch.bfloat16)
    with Trace() as wide:
        case.forward()
    with Trace() as narrow, saved_tensors() as saved:
        case.layer(case.x)
    assert 0.5 < narrow.bytes_sent / wide.bytes_sent <= 0.52
    assert [tensor.nbytes for tensor in saved] == [6 * 128]
    held = [*case.layer.parameters(), *case.layer.buffers(), *filter(torch.is_tensor, vars(case.layer).values())]
    assert sorted(tensor.nbytes for tensor in held) == [6 * 2, 6 * 4, 6 * 128]


@on_ranks(2)
@both
@formats
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_reaches_its_token_or_its_channel_and_no_other(kind, bits, value):
    case = QuantizedCase(kind, bits)
    with torch.no_grad():
        case.x[2, 1, 3] = case.weight[4, 0] = value if dist.get_rank() == 0 else 1
    out, _ = mc2.quantize(layer_of(case), bits)(case.x)
    expected = torch.zeros(out.shape, dtype=torch.bool)
    expected[2, 1] = kind == "column" or dist.get_rank() == 0
    expected[..., 4] |= kind == "row" or dist.get_rank() == 0
    assert torch.equal(~out.isfinite().cpu(), expected)


@on_ranks(2)
@both
@formats
def test_an_empty_batch(kind, bits):
    case = QuantizedCase(kind, bits)
    out, _ = case.layer(case.x[:, :0])
    out.sum().backward()
    assert out.shape == case.expected[:, :0].shape


@on_ranks(2, 8, cpu_only=True)
@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_vendors_int8_form_gives_the_same_result(kind, dtype):
    mc2.turbo_config.update(backend="ascend", check=1)
    with fake_npu.installed(A2) as fake:
        QuantizedCase(kind, "int8", rows=2, k=256, n=256, dtype=dtype).check(tolerance=0.01)
    names = ["int8 gather", "scatter"] if kind == "column" else ["int8 scatter", "gather"]
    assert [name for name, _ in fake.calls] == names
    assert paths() == {"ascend"}


@on_ranks(2, cpu_only=True)
@both
@pytest.mark.parametrize(
    ("bits", "soc", "takes_int8", "reason"),
    [("fp8", ASCEND_950, True, "FP8"), ("int8", ASCEND_950, True, "A2 and A3"), ("int8", A3, False, "7.2.0")],
)
def test_elsewhere_the_portable_path_runs_and_the_report_says_why(kind, bits, soc, takes_int8, reason):
    mc2.turbo_config.backend = "ascend"
    with fake_npu.installed(soc, takes_int8=takes_int8):
        QuantizedCase(kind, bits, rows=2, k=256, n=256, dtype=torch.bfloat16).check(tolerance=0.01)
    forward = mc2.report()[0]
    assert (forward.backend, forward.dtype) == ("pipelined", f"bfloat16 as {bits}")
    assert reason in forward.reason


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("reason", ["CANN 8.3", "hccl_buffer_size", "HCCL_BUFFSIZE", "began in the operators' 16-bit"])
def test_an_obstacle_to_int8_on_one_rank_sends_all_to_the_portable_path(reason):
    mc2.turbo_config.backend = "ascend"
    case = QuantizedCase("column", "int8", rows=2, k=256, n=256, dtype=torch.bfloat16)
    with fake_npu.installed(A3) as fake, mock.patch.dict(os.environ):
        if "16-bit" in reason:
            case.forward()
            mc2.report(reset=True)
        elif dist.get_rank() == 1 and "CANN" in reason:
            fake.cann = "8.2.RC1"
        elif dist.get_rank() == 1:
            fake.hccl_config.update({reason: 100}) if reason.islower() else os.environ.update({reason: "100"})
        case.check(tolerance=0.01)
    assert [entry.backend for entry in mc2.report()] == ["pipelined", "ascend"]
    assert reason in mc2.report()[0].reason


@on_ranks(2)
@formats
@pytest.mark.parametrize("family", ["gpt", "llama", "moe", "moe-overlap", "spec"])
def test_a_model_keeps_its_loss_and_its_tied_and_trainable_weights(family, bits):
    models.start()
    wide, model = both_specs("gpt") if family == "spec" else (frozen(family), frozen(family))
    for side in (wide, model):
        side.requires_grad_(False).embedding.word_embeddings.requires_grad_()  # so that backward crosses every layer
        trainable = side.decoder.layers[1].self_attention.linear_proj.weight.requires_grad_()
    loss = losses(wide).mean()
    mc2.enable()
    narrow, expected = gradients_and_reference(mc2.quantize(model, bits), wide, bits)
    assert_agree(narrow, expected)
    assert 0 < relative_error(narrow["loss"], loss.detach()) < 0.01
    still_wide = [linear.layer.weight for linear in parallel_linears(model) if not linear.is_tied]
    assert [weight.data_ptr() for weight in still_wide if weight.itemsize > 1] == [trainable.data_ptr()]
    assert model.embedding.word_embeddings.weight.dtype == torch.float32


@on_ranks(2)
def test_a_model_with_nothing_to_quantize_or_a_bad_kind_is_refused():
    models.start()
    for model, bits, message in [
        (models.build(), "int8", "nothing to quantize.*Freeze it first"),
        (mc2.quantize(frozen()), "fp8", "quantized already"),
        (torch.nn.Linear(2, 2).requires_grad_(False), "int8", "this Linear is not a Megatron model"),
        (frozen().to("meta"), "int8", "meta device"),
        (frozen(), "int4", "one of int8, fp8"),
    ]:
        with pytest.raises(ValueError, match=message):
            mc2.quantize(model, bits)


@on_ranks(2, cpu_only=True)
def test_a_model_on_the_cpu_agrees_on_its_scales_on_the_device_that_the_group_can_move():
    class OnTheDevice(torch.Tensor):
        pass

    def to(tensor, target, *, real=torch.Tensor.to):
        if isinstance(target, torch.device):
            return tensor.as_subclass(OnTheDevice if target.index == 7 else torch.Tensor)
        return real(tensor, target)

    models.start()
    model, expected = frozen(), mc2.quantize(frozen())
    with (
        mock.patch("mc2.core.devices.transfer_device", return_value=torch.device("cpu", 7)),
        mock.patch.object(torch.Tensor, "to", to),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        mc2.quantize(model)
    assert {type(call.args[0]) for call in all_reduce.call_args_list} == {OnTheDevice}
    assert torch.equal(losses(model), losses(expected))


@on_ranks(2)
@formats
def test_casting_a_quantized_model_leaves_its_values_and_scales(bits):
    models.start()
    model = mc2.quantize(frozen(), bits)
    layer = model.decoder.layers[0].mlp.linear_fc1
    before = dequantize(layer)
    model.bfloat16()
    assert torch.equal(dequantize(layer), before)
    assert (layer.weight.itemsize, layer.bias.dtype) == (1, torch.bfloat16)


@on_ranks(2)
@formats
@pytest.mark.parametrize("quantize_first", [False, True])
def test_lora_trains_on_top_and_merging_says_why_not(bits, quantize_first, tmp_path):
    models.start()
    mc2.enable()
    wide = adapted("llama")
    mc2.lora.save(wide, tmp_path)
    model = frozen("llama")
    model.load_state_dict({name: value for name, value in wide.state_dict().items() if "lora_" not in name})
    model = mc2.lora.load(mc2.quantize(model, bits) if quantize_first else model, tmp_path)
    model = model if quantize_first else mc2.quantize(model, bits)
    assert_agree(*gradients_and_reference(model, wide, bits))
    model.zero_grad()
    trainer = Trainer(model, distributed_optimizer=True)
    steps = [trainer.step(0)["loss 0"] for _ in range(4)]
    assert steps[-1] < steps[0]
    with pytest.raises(ValueError, match="cannot be merged into a quantized model"):
        mc2.lora.merge(model)


@on_ranks(2)
@formats
def test_the_state_dict_saves_and_loads_and_a_mismatch_is_an_error(bits, tmp_path):
    import safetensors.torch

    models.start()
    source, file = mc2.quantize(frozen(), bits), tmp_path / f"{dist.get_rank()}.safetensors"
    safetensors.torch.save_file({k: v for k, v in source.state_dict().items() if torch.is_tensor(v)}, file)
    state = safetensors.torch.load_file(file)
    model = mc2.quantize(frozen(seed=1), bits)
    model.load_state_dict(state)
    assert torch.equal(losses(model), losses(source))
    other_kind = mc2.quantize(frozen(), "int8" if bits == "fp8" else "fp8")
    for wrong in (frozen().state_dict(), other_kind.state_dict()):
        with pytest.raises(ValueError, match="Load a full-precision checkpoint before"):
            model.load_state_dict(wrong)
    with pytest.raises(RuntimeError, match="size mismatch"):
        frozen().load_state_dict(state, strict=False)
    for ending in ("weight_scale", "linear_fc1.weight"):
        with pytest.raises(ValueError, match="only one of"):
            model.load_state_dict({k: v for k, v in state.items() if not k.endswith(ending)}, strict=False)


@pytest.mark.slow
@on_ranks(4)
def test_a_sharded_checkpoint_moves_across_sizes(tmp_path):
    def dequantized(model):
        linears = [linear for linear in parallel_linears(model) if not linear.is_tied]
        return {linear.name: dequantize(linear.layer) for linear in linears}

    kinds = {"gpt": "int8", "llama": "fp8", "moe": "int8"}
    models.start(tp=2)
    for family, bits in kinds.items():
        source = frozen(family)
        models.save_checkpoint(source, tmp_path / family)
        models.save_checkpoint(mc2.quantize(source, bits), tmp_path / f"{family}-{bits}")

    models.start(tp=4)
    for family, bits in kinds.items():
        expected, model = frozen(family, seed=1), mc2.quantize(frozen(family, seed=2), bits)
        models.load_checkpoint(expected, tmp_path / family)
        models.load_checkpoint(model, tmp_path / f"{family}-{bits}")
        assert_agree(dequantized(model), dequantized(mc2.quantize(expected, bits)), tolerance=0)
        assert torch.equal(losses(model), losses(expected))

    mc2.enable()
    mc2.disable()  # after which the error is Megatron's own again
    with pytest.raises((CheckpointException, KeyError), match=r"linear_\w+\.weight"):
        models.load_checkpoint(frozen(), tmp_path / "gpt-int8")
    mc2.enable()
    for model, folder, message in (
        (mc2.quantize(frozen()), "gpt", "are in full precision, and the model's are int8. Load it first"),
        (frozen(), "gpt-int8", "are int8, and the model's are in full precision"),
        (mc2.quantize(frozen(), "fp8"), "gpt-int8", r"the model's are fp8. Call mc2.quantize\(model, 'int8'\)"),
    ):
        with pytest.raises(ValueError, match=message):
            models.load_checkpoint(model, tmp_path / folder)


@on_ranks(2)
def test_an_output_layer_with_an_adapter_loads_under_another_vocabulary_padding(tmp_path):
    models.start()
    source = mc2.quantize(adapted("llama", "output_layer"))
    models.save_checkpoint(source, tmp_path)
    with mock.patch.object(models, "VOCABULARY", 2 * models.VOCABULARY):
        model = mc2.quantize(mc2.lora.inject(frozen("llama"), rank=3, targets="output_layer"))
    models.load_checkpoint(model, tmp_path)
    for name in ("weight", "weight_scale", "lora_B"):
        old, new = (getattr(side.output_layer, name) for side in (source, model))
        assert torch.equal(new[: len(old)], old) if dist.get_rank() == 0 else not new.any()


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("version", fake_npu.SCHEMA_VERSIONS)
def test_outside_the_fused_operators_an_npu_quantizes_and_multiplies_int8_by_its_own_kernels(version):
    mc2.enable(backend="ascend", schedule="collective", chunks=2)
    with fake_npu.installed() as fake, fake_npu.behind_real_schemas(fake, version):
        for kind in ("column", "row"):  # k is too small for the fused ones
            QuantizedCase(kind, "int8", dtype=torch.bfloat16).check(tolerance=2e-2)
    assert (fake.calls, fake.kernels) == ([], {"dynamic_quant": 2, "quant_matmul": 6})

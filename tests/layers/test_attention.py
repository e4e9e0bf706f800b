"""The fused attention against the formula in float64, on this device's kernels and on the fake NPU's."""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mc2
from mc2.backends import attention as kernels
from mc2.backends.ascend import attention as ascend
from mc2.bench.memory import measure_memory
from mc2.core.log import logger
from mc2.core.origin import names_read
from mc2.layers import attention_masks
from tests.support import fake_npu, models
from tests.support.pool import device, on_ranks

pytestmark = pytest.mark.megatron
HEADS, SIZE = 4, 8  # on each rank


class Case(NamedTuple):
    """``seen`` is [batch, 1 or heads, queries, keys]. A query that sees nothing there is padding."""

    seen: Any
    mask: Any = None
    packing: Any = None
    options: Any = None
    on_npu: str = "BNSD 0"  # the vendor's layout and sparse mode. "BNSD 0" is a dense mask, a block at a time


def packing(lengths, key_lengths=None, slots=None, **others):
    from megatron.core.packed_seq_params import PackedSeqParams

    def sums(lengths):
        return lengths and torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device())

    key_lengths = key_lengths or lengths
    fields = "thd", sums(lengths), sums(key_lengths), sums(slots), sums(slots), max(lengths), max(key_lengths)
    return PackedSeqParams(*fields, **others)


def cases(s):
    """For a length that 8 divides."""
    i, e = torch.arange(s), s // 8
    age = (i[:, None] - i)[None, None]
    causal, window, everything = age >= 0, (age >= 0) & (age <= 3), age == age

    def together(*rows):
        ids = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
        return (ids[:, :, None] == ids[:, None])[:, None]

    def padded(real, band=causal):
        return band & real & real.mT

    ends = torch.stack([i >= e, i < 5 * e])[:, None, None]
    holes = torch.stack([i % 3 != 1, i >= 0])[:, None, None]
    lengths, documents = [e, 1, 7 * e - 1], together([e, 1, 7 * e - 1], [3 * e, 5 * e])
    slots = padded(((i < e) | ((i >= 2 * e) & (i < 5 * e)))[None, None, None]) & together([2 * e, 6 * e])
    by_head = causal & (age != torch.arange(1, HEADS + 1)[:, None, None])
    short, both_ways, cross = {"window_size": (3, 0)}, {"kind": "padding"}, {"kind": "padding", "type": "cross"}
    newest = [*range(2 * e, 3 * e), *range(6 * e, s)]
    return {
        "causal": Case(causal, on_npu="BNSD 2"),
        "no groups": Case(causal, options={"groups": HEADS}, on_npu="BNSD 2"),
        "layer scaling": Case(causal, options={"apply_query_key_layer_scaling": True}, on_npu="BNSD 2"),
        "the future as a mask": Case(causal, ~causal[0, 0], on_npu="BNSD 2"),
        "window": Case(window, options=short, on_npu="SBH 4"),
        "a window that hides nothing": Case(causal, options={"window_size": (s - 1, 0)}, on_npu="BNSD 2"),
        "a window that hides one key": Case(
            causal & (age < s - 1), options={"window_size": (s - 2, 0)}, on_npu="SBH 4"
        ),
        "both ways": Case(everything, options=both_ways),
        "window both ways": Case((age <= 3) & (age >= -2), options=both_ways | {"window_size": (3, 2)}, on_npu="SBH 4"),
        "padding": Case(padded(ends), ~ends, on_npu="TND 3"),
        "padding and window": Case(padded(ends, window), ~ends, options=short, on_npu="TND 4"),
        "padding in a square": Case(padded(ends), ~padded(ends), on_npu="TND 3"),
        "padding as BERT's": Case(padded(ends, everything), ~padded(ends, everything), None, both_ways, "TND 0"),
        "padding that looks back": Case(causal & ends, ~(causal & ends)),
        "holes": Case(causal & holes, ~holes),
        "holes and window": Case(window & holes, ~holes, options=short),
        "documents": Case(causal & documents, ~(causal & documents), on_npu="TND 3"),
        "a prefix that sees its future": Case(causal | (i < 3 * e), ~(causal | (i < 3 * e))),
        "a mask for each head": Case(by_head, ~by_head),
        "cross-attention": Case(everything & ends, ~ends, options=cross),
        "packed": Case(causal & together(lengths), None, packing([e, 0, 1, 7 * e - 1]), on_npu="TND 3"),
        "packed and window": Case(window & together(lengths), None, packing(lengths), short, "TND 4"),
        "packed and the future": Case(causal & together(lengths), ~causal, packing(lengths), on_npu="TND 3"),
        "packed and holes": Case(causal & together(lengths) & holes[:1], ~holes[:1], packing(lengths)),
        "packed with padding": Case(slots, None, packing([e, 3 * e], slots=[2 * e, 4 * e]), on_npu="TND 3"),
        "packed after a cache": Case(
            (causal & together([3 * e, 5 * e]))[:, :, newest], None, packing([e, 2 * e], [3 * e, 5 * e]), on_npu="TND 3"
        ),
        "one token after a cache": Case(causal[:, :, -1:]),
        "one token and a window": Case(window[:, :, -1:], options=short),
        "one token and padding": Case(ends, ~ends),
        "tokens after a cache": Case(causal[:, :, 3 * e :], on_npu="SBH 3"),
        "tokens after a cache and a window": Case(window[:, :, 3 * e :], options=short, on_npu="SBH 4"),
        "tokens after a cache and padding": Case((causal & ends)[:, :, 3 * e :], ~ends),
    }


def layer_for(options=None, dropout=0.0, stock=False, **more):
    from megatron.core.transformer.enums import AttnMaskType

    from mc2.layers.attention import FusedAttention, MegatronsAttention

    options, world = {**(options or {}), **more}, dist.get_world_size()
    kind, attention_type = AttnMaskType[options.pop("kind", "causal")], options.pop("type", "self")
    sizes = {"num_attention_heads": HEADS * world, "num_query_groups": options.pop("groups", 2) * world}
    config = models.config(kv_channels=SIZE, attention_dropout=dropout, sequence_parallel=False, **sizes, **options)
    return (MegatronsAttention if stock else FusedAttention)(config, 2, kind, attention_type)


def operands(case, dtype=torch.float32, size=SIZE):
    batch, groups = 1 if case.packing else 2, (case.options or {}).get("groups", 2)
    (queries, keys), generator = case.seen.shape[2:], torch.Generator().manual_seed(0)
    shapes = (queries, batch, HEADS, size), (keys, batch, groups, size), (keys, batch, groups, size)
    return [torch.randn(shape, generator=generator).to(device(), dtype).requires_grad_() for shape in shapes]


def call(layer, case, q, k, v):
    if case.packing:
        q, k, v = (x.squeeze(1) for x in (q, k, v))
    out = layer(q, k, v, None if case.mask is None else case.mask.to(device()), packed_seq_params=case.packing)
    return out.view(len(q), -1, HEADS, q.shape[-1])


def formula(case, q, k, v):
    k, v = (x.repeat_interleave(HEADS // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) / SIZE**0.5
    return torch.einsum("bhqk,kbhd->qbhd", scores.masked_fill(~case.seen, -1e30).softmax(-1), v)


def assert_right(name, case, dtype=torch.float32, tolerance=1e-5, size=SIZE):
    tensors = operands(case, dtype, size)
    exact = [x.detach().cpu().double().requires_grad_() for x in tensors]
    out, expected = call(layer_for(case.options), case, *tensors), formula(case, *exact)
    is_real = case.seen.any(-1).permute(2, 0, 1)[..., None]
    grad = (torch.randn(out.shape, generator=torch.Generator().manual_seed(1)) * is_real).to(dtype)
    assert out.dtype == dtype and out.isfinite().all(), name
    found = (out.detach().cpu() * is_real, *torch.autograd.grad(out, tensors, grad.to(device())))
    wanted = (expected.detach() * is_real, *torch.autograd.grad(expected, exact, grad.double()))
    errors = [models.relative_error(a.cpu(), b) for a, b in zip(found, wanted, strict=True)]
    assert all(error < tolerance for error in errors), (name, errors)


@contextlib.contextmanager
def blocks_of(queries):
    with mock.patch.object(kernels, "BLOCK", queries), mock.patch.object(ascend, "MOST_QUERIES_WITH_DROPOUT", queries):
        yield


@on_ranks(1)
@pytest.mark.parametrize(("dtype", "tolerance", "block"), [(torch.float32, 1e-5, 5), (torch.bfloat16, 1e-2, 1024)])
def test_each_case_has_the_formulas_result_and_gradients(dtype, tolerance, block):
    models.start()
    mc2.turbo_config.check = 1  # which must accept every case too
    with blocks_of(block):
        for name, case in cases(24).items():
            assert_right(name, case, dtype, tolerance)


@on_ranks(1, cpu_only=True)
def test_each_case_reaches_the_npus_kernel():
    models.start()
    with fake_npu.attention() as fake, blocks_of(5):
        for name, case in cases(24).items():
            fake.attention_calls.clear()
            assert_right(name, case)
            assert {f"{x.layout} {x.sparse_mode}" for x in fake.attention_calls} == {case.on_npu}, name
            assert len(fake.attention_calls) == 1 or case.on_npu == "BNSD 0", name


@on_ranks(1, cpu_only=True)
def test_a_call_beyond_the_npus_limits_takes_another_way():
    models.start()
    every = cases(16)
    for soc, case, options, layouts in (
        (fake_npu.FIRST_910, every["packed and window"], {}, {"math"}),
        (fake_npu.A2, every["window"], {"dtype": torch.float64}, {"math"}),
        (fake_npu.A3, every["causal"], {"size": 520, "tolerance": 1e-4}, {"SBH"}),
        (fake_npu.ASCEND_950, every["causal"], {"size": 776, "tolerance": 1e-4}, {"math"}),
        (fake_npu.A2, Case(every["causal"].seen[..., 6:]), {}, {"BNSD"}),  # more queries than keys
    ):
        with fake_npu.attention(soc) as fake:
            assert_right(layouts, case, **options)
            assert {x.layout for x in fake.attention_calls} == layouts
    with fake_npu.attention(), torch.no_grad():  # too many sequences for one call
        q, k, v = torch.randn(3, 1025, HEADS, SIZE)
        torch.testing.assert_close(layer_for()(q, k, v, None, packed_seq_params=packing([1] * 1025)), v.flatten(1))


@on_ranks(1, cpu_only=True)
@pytest.mark.skipif(not fake_npu.WHEELS, reason="set MC2_TORCH_NPU_WHEELS to a folder of torch_npu wheels")
@pytest.mark.parametrize("version", fake_npu.SCHEMA_VERSIONS)
def test_the_calls_bind_to_the_vendors_schema(version):
    models.start()
    with fake_npu.attention() as fake, fake_npu.behind_real_schemas(fake, version), torch.no_grad():
        assert isinstance(fake.npu_fusion_attention, torch._ops.OpOverloadPacket)
        for name in ("window", "tokens after a cache", "packed", "packed and window"):
            tensors = operands(case := cases(16)[name])
            torch.testing.assert_close(call(layer_for(case.options), case, *tensors), formula(case, *tensors))


def bytes_of(case, dropout, layer=None):
    tensors, layer = operands(case), layer or layer_for(case.options, dropout)
    case = case._replace(mask=None if case.mask is None else case.mask.to(device()))
    peak, _ = measure_memory(lambda: call(layer, case, *tensors).sum().backward(), device())
    return peak


LONG = ("causal", "window", "padding", "holes", "documents", "packed", "tokens after a cache")


@on_ranks(1)
def test_memory_is_linear_in_the_length():
    """The most bytes that forward and backward hold at once, without the caller's own mask."""
    models.start()
    short, long = cases(192), cases(384)
    with blocks_of(48):
        for name, dropout in [*zip(LONG, itertools.repeat(0.0)), ("causal", 0.1), ("packed and window", 0.1)]:
            assert bytes_of(long[name], dropout) <= 2.15 * bytes_of(short[name], dropout), (name, dropout)
    stock = layer_for(stock=True)
    assert bytes_of(long["causal"], 0, stock) > 3.5 * bytes_of(short["causal"], 0, stock)
    assert bytes_of(long["causal"], 0, stock) > 10 * bytes_of(long["causal"], 0)


@on_ranks(1, cpu_only=True)
def test_the_npu_gets_no_square_mask_and_makes_none_for_dropout():
    models.start()
    with fake_npu.attention() as fake, blocks_of(16), torch.no_grad():
        every = cases(256)
        for name, dropout in itertools.product(LONG, (0.0, 0.1)):
            fake.attention_calls.clear()
            call(layer_for(every[name].options, dropout), every[name], *operands(every[name]))
            one_block = 2 * 16 * 256 * ((name == "holes") + HEADS / 8 * (dropout > 0))
            assert max(x.square_bytes for x in fake.attention_calls) <= one_block, (name, dropout)


@on_ranks(2)
@pytest.mark.parametrize("on_npu", [False, True])
def test_dropout_differs_between_ranks_and_is_the_same_in_backward(on_npu):
    """With the rows of an identity as values, the result shows the probabilities that dropout has left."""
    models.start()
    with fake_npu.attention() if on_npu else contextlib.nullcontext(), blocks_of(5):
        for name in ("causal", "window", "holes", "packed"):
            case = cases(16)[name]
            (q, k, _), layer = operands(case, size=16), layer_for(case.options, 0.25)
            v = torch.eye(16, device=device())[:, None, None].expand_as(k).clone().requires_grad_()
            before, out = torch.get_rng_state(), call(layer, case, q, k, v)
            weights = formula(case, *(x.cpu() for x in (q, k, v))).to(device())
            is_kept = out != 0
            assert 0.6 < is_kept.sum() / (weights != 0).sum() < 0.9
            expected, grad = weights * is_kept / 0.75, torch.linspace(-1, 1, out.numel()).view_as(out).to(out)
            torch.testing.assert_close(out, expected)
            torch.testing.assert_close(*(torch.autograd.grad(x, (q, k), grad) for x in (out, expected)))
            assert torch.equal(torch.get_rng_state(), before)  # the ranks' shared generator must stay in step
            dist.all_reduce(ranks := is_kept.int())
            assert (ranks == 1).any()
            torch.testing.assert_close(call(layer.eval(), case, q, k, v), weights)


@on_ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_recompute_repeats_the_dropout(sequence_parallel):
    from mc2.spec import get_gpt_layer_spec

    models.start()
    mc2.enable()

    def gradients(dropout=0.3, **options):
        options |= {"attention_dropout": dropout, "window_size": (6, 0), "sequence_parallel": sequence_parallel}
        return models.gradients(models.build("llama", spec=get_gpt_layer_spec(), **options), models.tokens())

    with blocks_of(5):
        expected = gradients()
        assert expected["loss"] != gradients(0.0)["loss"]
        models.assert_agree(gradients(recompute_granularity="selective"), expected)
        full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
        models.assert_agree(gradients(**full), expected)


@on_ranks(1)
def test_the_layers_of_a_pass_read_a_mask_once_and_see_it_change():
    models.start()
    every, layers = cases(16), [layer_for() for _ in range(3)]
    tensors, mask = operands(every["documents"]), every["documents"].mask.to(device()).clone()
    with mock.patch.object(attention_masks, "_read_square", wraps=attention_masks._read_square) as read:
        for layer in layers[:2]:
            layer(*tensors, mask.detach())
        assert read.call_count == 1
    for target, layer, name in ((mask, layers[2], "the future as a mask"), (mask.data, layers[2], "documents")):
        target.copy_(every[name].mask)  # through .data, as by a collective, the version stays
        expected = formula(every[name], *(x.cpu() for x in tensors))
        torch.testing.assert_close(layer(*tensors, mask).cpu(), expected.flatten(2))


@on_ranks(1, cpu_only=True)
def test_it_runs_on_meta_tensors_under_autocast_and_compile_in_inference_mode_and_on_nothing():
    models.start()
    every = cases(16)
    for name in ("causal", "window"):
        layer, tensors = layer_for(every[name].options), operands(every[name])
        expected = formula(every[name], *tensors).flatten(2)
        on_meta = [x.detach().to("meta").requires_grad_() for x in tensors]
        layer(*on_meta, None).sum().backward()
        assert on_meta[1].grad.shape == tensors[1].shape
        with torch.autocast("cpu", torch.bfloat16):
            assert models.relative_error(layer(*tensors[:2], tensors[2].bfloat16(), None).detach(), expected) < 0.02
        with fake_npu.attention():
            ascend._triangle.cache_clear()
            with torch.inference_mode():
                torch.testing.assert_close(layer(*tensors, ~every["causal"].seen), expected)
            assert name == "causal" or not ascend._triangle(tensors[0].device).is_inference()
            for part in (slice(0), (slice(None), slice(0))):
                (out := layer(*(x[part] for x in tensors), None)).sum().backward()
                assert out.shape == expected[part].shape
        assert all(x.grad is not None and not x.grad.any() for x in tensors)
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(*tensors, None), expected)


@on_ranks(1)
def test_bad_input_is_explained():
    models.start()
    layer, tensors = layer_for(), operands(cases(16)["causal"])
    flat = [x[:, 0] for x in tensors]
    for mask in (torch.ones(2, 16), torch.ones(2, 16, dtype=torch.bool), torch.ones(1, 1, 32, 32) > 0, (None, None)):
        with pytest.raises(ValueError, match=r"must be bool.*\[2, 4, 16, 16\]. For a tokenizer's"):
            layer(*tensors, mask)
    for given, message in (
        (packing([8, 9]), "at most the batch's 16 tokens"),
        (packing([8, -1]), "running sums"),
        (packing([8, 4], slots=[6, 6]), "padded to"),
        (packing([8, 8], [16]), "different numbers of sequences"),
        (mock.Mock(**vars(packing([16])) | {"qkv_format": "sbhd"}), "qkv_format='thd'"),
        (mock.Mock(**vars(packing([16])) | {"local_cp_size": 2}), "no context parallelism"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(*flat, None, packed_seq_params=given)
    with pytest.raises(ValueError, match="a batch of one row"):
        layer(*tensors, None, packed_seq_params=packing([16]))
    with pytest.raises(ValueError, match="attention_bias"):
        layer(*tensors, None, attention_bias=torch.zeros(1, 1, 16, 16))
    with pytest.raises(ValueError, match="a causal layer sees no later key"):
        layer_for(window_size=(3, 3))(*tensors, None)


@on_ranks(1)
def test_another_softmax_runs_megatrons_code_and_says_why():
    from megatron.core.transformer import TransformerConfig

    models.start()
    tensors = operands(cases(16)["causal"])
    options = {"softmax_type": "off-by-one", "attn_logit_softcapping": 2.0}
    if not (options := {name: x for name, x in options.items() if hasattr(TransformerConfig, name)}):
        pytest.skip("this release has one softmax")
    for name, value in options.items():
        with mock.patch.object(logger, "log") as log:
            out = layer_for({name: value})(*tensors, None)
        assert torch.equal(out, layer_for({name: value}, stock=True)(*tensors, None))
        assert not torch.allclose(out, layer_for()(*tensors, None), atol=1e-2)
        assert f"because the fused kernels lack {name}" in log.call_args.args[-1]


HONOURED = """
attention_dropout kv_channels num_attention_heads num_query_groups apply_query_key_layer_scaling sequence_parallel
window_size window_attn_skip_freq context_parallel_size softmax_type attn_logit_softcapping softmax_scale
"""
NO_OTHER_FUNCTION = """
fp16 bf16 params_dtype masked_softmax_fusion attention_softmax_in_fp32 perform_initialization init_method
"""


@on_ranks(1)
def test_megatrons_attention_reads_no_option_that_mc2_has_not_heard_of():
    from mc2.layers.attention import MegatronsAttention

    models.start()
    read = (names_read(MegatronsAttention.__init__) | names_read(MegatronsAttention.forward)) & {*vars(models.config())}
    assert "kv_channels" in read
    assert not read - {*HONOURED.split(), *NO_OTHER_FUNCTION.split()}


@on_ranks(1, cpu_only=True)
def test_the_check_stops_a_kernel_whose_window_is_one_key_too_long():
    models.start()
    with fake_npu.attention() as fake:
        right = fake.npu_fusion_attention
        fake.npu_fusion_attention = lambda *args, pre_tockens, **x: right(*args, pre_tockens=pre_tockens + 1, **x)
        for name in ("window", "packed and window"):
            case = cases(16)[name]
            run = functools.partial(call, layer_for(case.options), case, *operands(case, torch.bfloat16))
            run()
            with mc2.turbo_config.override(check=1), pytest.raises(RuntimeError, match="differs from the formula"):
                run()

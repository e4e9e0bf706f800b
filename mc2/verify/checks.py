"""What ``mc2 verify`` computes. Each check yields trials: one piece of work, to be run stock and then fused."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mc2
from mc2.backends.ascend.limits import LEAST_K
from mc2.backends.attention import attend, each_sequence
from mc2.bench import gpt
from mc2.core import collectives
from mc2.core.call import ALL_REDUCE, COMBINE, DISPATCH, GATHER, SCATTER
from mc2.core.visibility import CAUSAL, Band, Visibility
from mc2.ops.attention_check import by_formula

HEAD_SIZE, BATCH = 32, 4
LOSS = "the loss"
_FLOAT16_LOSS_SCALE = 1024.0

Results = dict[str, Tensor | None]
"""Named tensors, which are compared row by row."""


class Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    hidden: int
    length: int
    steps: int
    text: Tensor  # its bytes are the tokens


class Trial(NamedTuple):
    stock: Callable[[], Results]
    fused: Callable[[], Results]


class Check(NamedTuple):
    name: str
    trials: Callable[[Setup], Iterator[Trial]]
    operations: tuple[str, ...] = (GATHER, SCATTER)  # each must take the path under test
    dtype_suffix: str = ""  # of those operations' entries in the report
    precision: str = "full"
    needs_operators: bool = True  # on an NPU, or else the verdict is that it fell back
    schedule: str = "auto"  # in pieces, unless the settings name one


def _linears(
    setup: Setup,
    change: Callable[[Any], object] = lambda layer: None,
    micro_batches: int = 1,
    exact: Callable[[Setup], Callable[..., Tensor]] | None = None,
) -> Iterator[Trial]:
    """Forward and backward of a column and a row layer. ``change`` makes the fused layer differ from the stock one."""
    random = (exact or _exact_in_int8)(setup)
    for kind in ("column", "row"):
        stock, fused, x_shape, out_shape = _two_layers(setup, kind, random)
        change(fused)
        stock.requires_grad_(fused.weight.requires_grad)
        batches = [(random(*x_shape), random(*out_shape)) for _ in range(micro_batches)]
        yield Trial(*(partial(_forward_and_backward, layer, kind, batches) for layer in (stock, fused)))


def _forward_and_backward(layer: Any, kind: str, batches: list[tuple[Tensor, Tensor]]) -> Results:
    for x, grad in batches:
        x = x.clone().requires_grad_()
        out = layer(x)[0]
        out.backward(grad.clone())
    results = {f"the {kind} layer's output": out.detach(), f"the {kind} layer's input gradient": x.grad}
    if (weight := layer.weight).requires_grad:
        # Megatron's DDP trusts main_grad only if this flag is set.
        fused_gradient = weight.main_grad if getattr(weight, "grad_added_to_main_grad", False) else None
        gradient = fused_gradient if layer.gradient_accumulation_fusion else weight.grad
        results[f"the {kind} layer's weight gradient"] = gradient
    return results


def _fuse_main_grad(layer: Any) -> None:
    layer.gradient_accumulation_fusion = True
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    layer.weight.grad_added_to_main_grad = False


def _prefill(setup: Setup) -> Iterator[Trial]:
    """Inference without sequence parallelism, which is all that the vendor's all-reduce operator is for."""
    random = _exact_in_int8(setup)
    stock, fused, x_shape, _ = _two_layers(setup, "row", random, sequence_parallel=False)
    x = random(*x_shape)
    bits = "the bits of the output, which differ between ranks"

    @torch.no_grad()
    def run_fused() -> Results:
        out = fused.eval()(x)[0]
        digest = hashlib.sha256(out.float().cpu().numpy().tobytes()).hexdigest()
        distinct = len(set(collectives.share(digest, gpt.tensor_parallel_group(), setup.device)))
        return {"the output": out, bits: torch.tensor([distinct])}

    yield Trial(lambda: {"the output": stock(x)[0].detach(), bits: torch.tensor([1])}, run_fused)


def _two_layers(
    setup: Setup, kind: str, random: Callable[..., Tensor], **options: Any
) -> tuple[Any, Any, tuple[int, ...], tuple[int, ...]]:
    """Two of Megatron's layers with one weight, and the shapes of their input and output."""
    world = gpt.tensor_parallel_group().size()
    shard, whole = (setup.length // world, BATCH, setup.hidden), (setup.length, BATCH, 3 * setup.hidden // world)
    x_shape, out_shape = (shard, whole) if kind == "column" else (whole, shard)
    weight = random(out_shape[-1], x_shape[-1], shared_scales=kind == "row")
    layers = [gpt.build_linear(kind, x_shape[-1], out_shape[-1], setup.dtype, setup.device, **options) for _ in (0, 1)]
    for layer in layers:
        layer.weight.data.copy_(weight)
    return layers[0], layers[1], x_shape, out_shape


def _exact_in_int8(setup: Setup) -> Callable[..., Tensor]:
    """Random rows that int8 holds without rounding, so that the tolerance of full precision applies."""
    own, shared = (torch.Generator("cpu").manual_seed(seed) for seed in (torch.distributed.get_rank() + 1, 0))

    def random(*shape: int, shared_scales: bool = False) -> Tensor:
        values = torch.randint(-127, 128, shape, generator=own, device="cpu")
        values[..., 0] = 127
        powers = torch.randint(7, 10, (*shape[:-1], 1), generator=shared if shared_scales else own, device="cpu")
        return (values / 2.0**powers).to(setup.device, setup.dtype)

    return random


def _exact_in_fp8(setup: Setup) -> Callable[..., Tensor]:
    """The same for both FP8 formats. The ranks' largest values differ, so that a scale from the wrong one shows."""
    rank = torch.distributed.get_rank()
    generator = torch.Generator("cpu").manual_seed(rank)

    def random(*shape: int, shared_scales: bool = False) -> Tensor:
        values = torch.randint(-7, 8, shape, generator=generator, device="cpu")
        return (values / 2.0 ** (4 + rank % 3)).to(setup.device, setup.dtype)

    return random


def _train(setup: Setup, change: Callable[[Any], object] = lambda model: None) -> Iterator[Trial]:
    """Both passes of a step start from the same weights, so that rounding cannot add up and hide a fault."""
    group = gpt.tensor_parallel_group()
    config = gpt.transformer_config(setup.hidden, setup.hidden // HEAD_SIZE, 2, setup.dtype)
    model = gpt.build_gpt(config, LEAST_K * group.size(), setup.length, setup.device)
    change(model)
    scale = _FLOAT16_LOSS_SCALE if setup.dtype == torch.float16 else 1.0
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1 / scale, momentum=0.5)

    def run(tokens: Tensor) -> Results:
        return {LOSS: gpt.loss_and_backward(model, tokens, group, scale)[None], **_gradients(model)}

    windows, generator = setup.text.unfold(0, setup.length + 1, 1), torch.Generator("cpu").manual_seed(0)
    for starts in torch.randint(len(windows), (setup.steps, BATCH), generator=generator):
        step = partial(run, windows[starts].long().to(setup.device))
        yield Trial(step, step)
        optimizer.step()


def _experts(setup: Setup) -> Iterator[Trial]:
    is_large = setup.device.type == "npu" and gpt.tensor_parallel_group().size() >= 8
    # The vendor's operators need 2 MB between each two of 8 ranks or more.
    width, length = (setup.hidden, 4 * setup.length) if is_large else (LEAST_K, setup.length)
    layer = gpt.build_moe_layer(gpt.moe_config(setup.hidden, width, 2, setup.dtype), setup.device)
    x, grad = (_exact_in_int8(setup)(2, length, BATCH, setup.hidden)).unbind()

    def run() -> Results:
        layer.zero_grad()
        out = layer(tokens := x.clone().requires_grad_())[0]
        out.backward(grad)
        return {"the MoE's output": out.detach(), "the MoE's input gradient": tokens.grad, **_gradients(layer)}

    yield Trial(run, run)


def _embedding(setup: Setup) -> Iterator[Trial]:
    """Without and with gradient accumulation fusion, which take different paths in 16 bits."""
    from megatron.core.tensor_parallel import VocabParallelEmbedding

    world, random = gpt.tensor_parallel_group().size(), _exact_in_int8(setup)
    words = setup.length * world  # so that each occurs only a few times, since stock sums in 16 bits
    ids, grad = _tokens(setup, words).t(), random(setup.length // world, BATCH, setup.hidden)

    def run(layer: Any) -> Results:
        layer.zero_grad()
        main_grad = layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
        (out := layer(ids)).backward(grad.clone())
        return {"the embedding's output": out.detach(), "the embedding's gradient": main_grad + layer.weight.grad}

    for accumulate_main_grad in (False, True):
        config = gpt.transformer_config(world, world, 1, setup.dtype, gradient_accumulation_fusion=accumulate_main_grad)
        layer = VocabParallelEmbedding(
            words, setup.hidden, init_method=config.init_method, reduce_scatter_embeddings=True, config=config
        ).to(setup.device)
        layer.config = config  # which older releases do not keep
        layer.weight.data.copy_(random(words // world, setup.hidden))
        yield Trial(partial(run, layer), partial(run, layer))


def _loss(setup: Setup) -> Iterator[Trial]:
    """A trainable and a frozen output layer with its loss. Each token's loss has a weight of its own."""
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    group, random = gpt.tensor_parallel_group(), _exact_in_int8(setup)
    layer = gpt.build_linear("column", setup.hidden, LEAST_K, setup.dtype, setup.device)
    layer.weight.data.copy_(random(LEAST_K, setup.hidden) * 8 / setup.hidden**0.5)  # logits of about 1
    x, labels = random(setup.length // group.size(), BATCH, setup.hidden), _tokens(setup, LEAST_K * group.size())

    def run(losses_of: Callable[[Tensor], Tensor]) -> Results:
        layer.zero_grad()
        losses = losses_of(hidden := x.clone().requires_grad_())
        losses.backward(1.0 + labels % 3)
        results = {"a token's loss": losses.detach()[..., None], "the output layer's input gradient": hidden.grad}
        if layer.weight.requires_grad:
            results["the output layer's weight gradient"] = layer.weight.grad
        return results

    for trains in (True, False):
        layer.requires_grad_(trains)
        yield Trial(
            partial(run, lambda hidden: vocab_parallel_cross_entropy(layer(hidden)[0], labels)),
            partial(run, lambda hidden: mc2.linear_cross_entropy(hidden, layer.weight, labels, group=group)),
        )


def _attention(setup: Setup) -> Iterator[Trial]:
    """Each way to a kernel, against the formula in fp32. The window is short, so that one key too many shows."""
    random, length, scale = _exact_in_int8(setup), 4 * HEAD_SIZE, 0.5
    window, packed = Band(5, 0), [(tokens, tokens) for tokens in (7, 1, length - 8)]
    holes = (torch.arange(length, device=setup.device) % 3 == 1).expand(1, 1, length, -1)

    def operands(queries: int) -> list[Tensor]:
        return [random(tokens, 1, heads, HEAD_SIZE) for tokens, heads in ((queries, 4), (length, 2), (length, 2))]

    def run(name: str, function: Callable[..., Tensor], tensors: list[Tensor], grad: Tensor) -> Results:
        leaves = [x.clone().requires_grad_() for x in tensors]
        gradients = torch.autograd.grad(out := function(*leaves), leaves, grad.to(out.dtype))
        names = (f"the gradient of the {operand} in {name}" for operand in ("queries", "keys", "values"))
        return {name: out.detach(), **{what: x.flatten() for what, x in zip(names, gradients, strict=True)}}

    def plainly(visible: Visibility, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.cat([by_formula(*part, scale) for part in each_sequence(q, k, v, visible)])

    for name, queries, visible in (
        ("causal attention", length, Visibility(CAUSAL)),
        ("attention in a window", length, Visibility(window)),
        ("attention after a cache", 3, Visibility(CAUSAL)),
        ("attention in a window after a cache", 3, Visibility(window)),
        ("packed attention", length, Visibility(CAUSAL, packed)),
        ("packed attention in a window", length, Visibility(window, packed)),
        ("masked attention", length, Visibility(CAUSAL, mask=holes)),
    ):
        tensors, fused = operands(queries), partial(attend, visible=visible, scale=scale, dropout=0.0)
        grad = random(*tensors[0].shape)
        yield Trial(*(partial(run, name, function, tensors, grad) for function in (partial(plainly, visible), fused)))

    def with_dropout(visible: Visibility) -> Results:
        """The result is linear in the values, so the two sums are equal if both passes drop the same scores."""
        q, k, v = operands(length)
        out = attend(q, k, v.requires_grad_(), visible, scale, 0.5)
        (grad,) = torch.autograd.grad(out, v, out.detach())
        return {"dropout in backward": ((grad.float() * v).sum() / out.float().square().sum()).detach()[None]}

    for visible in (Visibility(window), Visibility(CAUSAL, mask=holes)):
        yield Trial(lambda: {"dropout in backward": torch.ones(1, device=setup.device)}, partial(with_dropout, visible))


def _tokens(setup: Setup, vocabulary: int) -> Tensor:
    """The same on every rank, and from every rank's part of the vocabulary, which a text's bytes would not be."""
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randint(vocabulary, (setup.length, BATCH), generator=generator, device="cpu").to(setup.device)


def _gradients(model: Any) -> Results:
    # Each gradient is one long row: a single row of an embedding's can be only rounding error.
    trained = ((name, parameter.grad) for name, parameter in model.named_parameters() if parameter.requires_grad)
    return {f"the gradient of {name}": None if grad is None else grad.flatten() for name, grad in trained}


def _add_adapters(model: Any) -> None:
    for name, factor in mc2.lora.inject(model).named_parameters():
        if name.endswith("lora_B"):  # left at zero, it would hide the first step's update and A's gradient
            factor.data.copy_(0.02 * torch.randn(factor.shape, generator=torch.Generator("cpu").manual_seed(0)))


INT8 = Check(
    "int8", partial(_linears, change=lambda layer: mc2.quantize(layer.requires_grad_(False))), dtype_suffix="int8"
)
FP8 = Check("fp8", partial(_linears, exact=_exact_in_fp8), dtype_suffix="e4m3", precision="fp8")
CHECKS = (
    Check("linears", _linears),
    Check("main_grad", partial(_linears, change=_fuse_main_grad, micro_batches=2), schedule="features"),
    Check("GPT", _train),
    Check("frozen GPT", partial(_train, change=gpt.freeze_linears)),
    Check("LoRA", partial(_train, change=_add_adapters)),
    Check("all-reduce", _prefill, (ALL_REDUCE,)),
    Check("embedding", _embedding, ("lookup_reduce_scatter", "all_gather_lookup"), needs_operators=False),
    Check("fused loss", _loss, ("all_gather_cross_entropy",), needs_operators=False),
    Check("MoE", _experts, (DISPATCH, COMBINE), needs_operators=False),
    Check("attention", _attention, operations=()),
    FP8,
    INT8,
)

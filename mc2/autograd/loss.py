"""The output layer with its loss, as one Function that holds a block of the logits at a time.

Forward also multiplies each block's softmax by the weight, so the input's gradient is a rescaling and a transfer.
Only a trainable weight needs the logits again. It takes them by blocks of the vocabulary, so that each row of its
gradient is one product over all tokens, rounded once.

The label's own probability stays out of the sums. Near 1, subtracting it afterwards would leave only rounding errors.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.autograd.passes import COLUMN, LinearOptions
from mc2.autograd.weight_grad import added_to_main_grad, weight_gradient
from mc2.backends.matmul import multiply
from mc2.backends.pieces import Piece, piece_of
from mc2.core.call import GATHER, REFERENCE
from mc2.core.errors import Mc2TypeError, Mc2ValueError
from mc2.ops import dispatch
from mc2.ops.fallback import Refusal
from mc2.ops.operands import Group, checked_operands, parallel_context
from mc2.ops.operations import as_matrix, move, moving, transfer_call

# The most logits in a block.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**23, 2**27
_LEAST_BLOCKS, _ALIGNMENT = 8, 128
# What a token's softmax adds up to in the matmul. At 1, a large vocabulary would underflow float16.
_SOFTMAX_SUM = 256
NO_WORD = -1e4
"""The logit of a row that only pads the vocabulary. Its probability is 0, and float16 can hold it."""


class Scaling(NamedTuple):
    """What a model does to each logit before the loss: ``scale * logit``, or ``cap * tanh(scale * logit)``."""

    scale: float = 1.0
    cap: float | None = None

    @property
    def gain(self) -> float:
        """The derivative at 0."""
        return self.scale if self.cap is None else self.scale * self.cap

    def apply_(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits if self.cap is None else logits.tanh_().mul_(self.cap)

    def slope(self, scaled: Tensor) -> Tensor | None:
        """The derivative where ``apply_`` gave these, as a share of ``gain``. Without a cap it is 1 everywhere."""
        return None if self.cap is None else (scaled / self.cap).square_().neg_().add_(1).clamp_(min=0)


class Head(NamedTuple):
    """What the loss must know of the output layer, besides its operands."""

    words: int | None = None  # the rows of the whole weight after these are padding
    scaling: Scaling = Scaling()
    with_argmax: bool = False


def linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, *, group: Group, gradient_accumulation_fusion: bool = False
) -> Tensor:
    """Each token's fp32 loss, as Megatron's output layer and vocabulary-parallel cross entropy give it.

    ``x`` is this rank's ``[s / W, ..., h]`` and ``weight`` its ``[vocabulary / W, h]``. ``labels`` and the result are
    the whole ``[s, ...]``. A label outside the vocabulary is not ignored: mask its loss, as with Megatron.
    """

    def run() -> Tensor:
        options = LinearOptions(COLUMN, parallel_context(group), gradient_accumulation_fusion)
        return cross_entropy(x, weight, labels, options, Head())[0]

    return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)()


def cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, options: LinearOptions, head: Head
) -> tuple[Tensor, Tensor | None]:
    """The same for either layout of a column layer, and each token's likeliest word if ``head`` asks for it."""
    return _LinearCrossEntropy.apply(x, weight, labels, options, head, torch.is_grad_enabled())


class _Softmax(NamedTuple):
    """What backward needs of each token, as columns."""

    label: Tensor  # counted from this rank's first word
    maximum: Tensor  # of the logits over the whole vocabulary
    total: Tensor  # of exp(logit - maximum)
    missing: Tensor  # 1 minus the label's probability, times the slope of any cap there
    share: Tensor  # turns this rank's product of softmax and weight into its term of the input's gradient


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, options: LinearOptions, head: Head, records: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, w = checked_operands(x, weight.t() if weight.dim() == 2 else weight)
        parallel, gathers = options.parallel, options.layout.forward == GATHER
        _check(x, w, labels, parallel.group.size() if gathers else 1)
        for_input, trains = (records and needs for needs in ctx.needs_input_grad[:2])
        first = parallel.group.rank() * len(weight)
        label, words = labels.reshape(-1, 1).long() - first, len(weight) if head.words is None else head.words - first
        forward = _Forward(w, label, words, head, for_input)
        if gathers:
            call, _ = transfer_call(GATHER, "cross_entropy", x.shape, x, parallel, n=w.shape[1], keep_gathered=trains)
            whole = dispatch.gather(call, parallel, as_matrix(x), forward.consume)
        else:
            shape = len(label), len(w), len(weight)
            Refusal("the fused loss has no input to gather", parallel.layer, parallel.group, shape, x).record(REFERENCE)
            forward.consume(piece_of((0, len(label))), whole := as_matrix(x), ())
        # One small gather replaces Megatron's three all-reduces.
        statistics = move(GATHER, forward.statistics[None], parallel, backward=False)
        loss, softmax = _combine(statistics, label, parallel.group.rank(), head.scaling)
        argmax = _argmax(statistics, len(weight)).view(labels.shape) if head.with_argmax else None
        ctx.scaling = head.scaling
        ctx.options, ctx.shape, ctx.dtype, ctx.words = options, (*labels.shape, x.shape[-1]), x.dtype, words
        # Saved-tensor hooks may hand backward a copy of the weight, and main_grad is on the Parameter itself.
        ctx.accumulate_into = weight if options.accumulate_main_grad and trains and weight.is_leaf else None
        ctx.save_for_backward(weight, whole if trains else None, forward.product, *softmax)
        return loss.view(labels.shape).data, argmax  # a view could not be changed in place

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> Gradients:
        weight, x, product, *columns = ctx.saved_tensors
        softmax, grad = _Softmax(*columns), grad.reshape(-1, 1) * ctx.scaling.gain
        with (
            nullcontext(lambda: None)
            if product is None
            else moving(
                ctx.options.layout.backward,
                _input_terms(product, weight, softmax, grad).view(ctx.shape),
                ctx.options.parallel,
                backward=True,
                overlapped=x is not None,
            )
        ) as grad_input:
            grad_weight = (
                None
                if x is None
                else _weight_gradient(x, weight, ctx.words, ctx.scaling, softmax, grad, ctx.accumulate_into)
            )
            return grad_input(), grad_weight, None, None, None, None


def _check(x: Tensor, w: Tensor, labels: Tensor, shards: int) -> None:
    if not x.is_floating_point() or labels.is_floating_point() or labels.dtype == torch.bool:
        raise Mc2TypeError(
            f"the input is {x.dtype} and the labels are {labels.dtype}. Pass floats, and integer token ids."
        )
    shape = (len(x) * shards, *x.shape[1:-1])
    if labels.shape != shape or labels.device != x.device:
        raise Mc2ValueError(
            f"the labels have shape {tuple(labels.shape)} on {labels.device}. "
            f"Give every rank the labels of the whole sequence, sequence first: shape {shape} on {x.device}."
        )
    if w.shape[1] == 0:
        raise Mc2ValueError("the weight has no rows. Give every rank an equal part of the vocabulary.")


class _Block:
    """Memory for one block of the logits after another. They are cut along a side of ``total``, by ``length``."""

    def __init__(self, total: int, other_side: int, like: Tensor) -> None:
        limit = _CPU_BLOCK if like.device.type == "cpu" else _ACCELERATOR_BLOCK
        length = max(1, min(limit // max(other_side, 1), math.ceil(total / _LEAST_BLOCKS)))
        self.length = length // _ALIGNMENT * _ALIGNMENT or length
        memory = like.new_empty(self.length * other_side)
        self._memories = memory, torch.empty_like(memory, dtype=torch.float32) if like.itemsize == 2 else memory

    def logits(self, x: Tensor, w: Tensor, words: int, scaling: Scaling) -> Tensor:
        """``x @ w``, scaled in at least fp32. Its columns after the first ``words`` are padding."""
        operand, precise = (memory[: len(x) * w.shape[1]].view(len(x), w.shape[1]) for memory in self._memories)
        multiply(x, w, operand)
        if words < w.shape[1]:
            operand[:, max(words, 0) :] = NO_WORD
        return scaling.apply_(operand if precise.dtype == operand.dtype else precise.copy_(operand))

    def rounded(self, logits: Tensor) -> Tensor:
        """The same block in the dtype of the matmuls."""
        memory = self._memories[0]
        return logits if logits.dtype == memory.dtype else memory[: logits.numel()].view_as(logits).copy_(logits)


class _Forward:
    """Fills in each token's largest logit, its label's logit, and the sum of exp(logit - largest) over the others.

    All three cover this rank's words. A fourth column may say which word has the largest logit. ``product`` is the
    softmax of those others, times the weight.
    """

    def __init__(self, w: Tensor, label: Tensor, words: int, head: Head, with_product: bool) -> None:
        self._w, (self._index, self._owned) = w, _find(label, w.shape[1])
        self._block, self._words, self._head = _Block(len(label), w.shape[1], w), words, head
        dtype = torch.promote_types(w.dtype, torch.float32)
        self.statistics = w.new_empty(len(label), 3 + head.with_argmax, dtype=dtype)
        self.product = w.new_empty(len(label), len(w)) if with_product else None

    def consume(self, piece: Piece, x: Tensor, _: Sequence[Tensor]) -> None:
        index, owned = piece.read(self._index), piece.read(self._owned)
        statistics = self.statistics.new_empty(len(x), self.statistics.shape[1])
        product = None if self.product is None else torch.empty_like(x)
        for rows in _slices(len(x), self._block.length):
            logits = self._block.logits(x[rows], self._w, self._words, self._head.scaling)
            slope = None if product is None else self._head.scaling.slope(logits)
            if self._head.with_argmax:
                statistics[rows, 3] = logits.argmax(1)  # fp32 holds it exactly, up to 2**24 words on a rank
            maximum, target = logits.amax(1, keepdim=True), logits.gather(1, index[rows])
            logits.scatter_(1, index[rows], target.masked_fill(owned[rows], -math.inf))
            others = logits.sub_(maximum).exp_().sum(1, keepdim=True)
            statistics[rows, :3] = torch.cat([maximum, target.masked_fill(~owned[rows], -math.inf), others], 1)
            if product is not None:
                softmax = _times_(logits.div_(_divisor(others)), slope)
                multiply(self._block.rounded(softmax), self._w.t(), product[rows])
        piece.copy(self.statistics, statistics)
        if self.product is not None and product is not None:
            piece.copy(self.product, product)


def _combine(statistics: Tensor, label: Tensor, rank: int, scaling: Scaling) -> tuple[Tensor, _Softmax]:
    """The loss, from every rank's statistics. So it has the same bits on every rank."""
    maxima, targets, sums = statistics[..., :3].split(1, dim=-1)
    maximum, target = maxima.amax(0), targets.amax(0)
    scales = (maxima - maximum).exp()
    others = (sums * scales).sum(0)
    total = others + (target - maximum).exp()
    # For a label outside the vocabulary, Megatron subtracts the largest logit.
    loss = total.log() - (target - maximum).masked_fill(target.isneginf(), 0)
    missing = _times_(others / total, scaling.slope(target))
    return loss, _Softmax(label, maximum, total, missing, _divisor(sums[rank]) * scales[rank] / total)


def _argmax(statistics: Tensor, words_of_a_rank: int) -> Tensor:
    rank = statistics[..., 0].argmax(0, keepdim=True)
    return rank * words_of_a_rank + statistics[..., 3].gather(0, rank).long()


def _input_terms(product: Tensor, weight: Tensor, softmax: _Softmax, grad: Tensor) -> Tensor:
    """This rank's term of every token's input gradient."""
    index, owned = _find(softmax.label, len(weight))
    scale, at_label, terms = grad * softmax.share, -grad * softmax.missing * owned, torch.empty_like(product)
    for rows in _slices(len(terms), math.ceil(len(terms) / _LEAST_BLOCKS)):
        terms[rows] = (product[rows] * scale[rows]).addcmul_(weight[index[rows, 0]], at_label[rows])
    return terms


def _weight_gradient(
    x: Tensor, weight: Tensor, own_words: int, scaling: Scaling, softmax: _Softmax, grad: Tensor, accumulate_into: Any
) -> Tensor | None:
    main_grad = getattr(accumulate_into, "main_grad", None)
    scale, at_label = grad / softmax.total, -grad * softmax.missing
    sums = weight.new_zeros(weight.shape) if main_grad is None else main_grad
    block = _Block(len(weight), len(x), x)
    for words in _slices(len(weight), block.length):
        part = weight[words]
        logits = block.logits(x, part.t(), own_words - words.start, scaling)
        slope = scaling.slope(logits)
        # A matmul of another shape may round a logit to above the maximum that forward found.
        _times_(logits.sub_(softmax.maximum).clamp_(max=0).exp_().mul_(scale), slope)
        index, owned = _find(softmax.label - words.start, len(part))
        logits.scatter_(1, index, torch.where(owned, at_label, logits.gather(1, index)))
        part.main_grad = sums[words]  # type: ignore[attr-defined]
        weight_gradient(x, block.rounded(logits), part, x.dtype)
    return sums if main_grad is None else added_to_main_grad(accumulate_into)


def _find(label: Tensor, words: int) -> tuple[Tensor, Tensor]:
    """An index that is safe to use among so many words, and whether it is the label."""
    index = label.clamp(0, words - 1)
    return index, index == label


def _times_(values: Tensor, slope: Tensor | None) -> Tensor:
    return values if slope is None else values.mul_(slope)


def _divisor(others: Tensor) -> Tensor:
    return (others / _SOFTMAX_SUM).clamp(min=torch.finfo(others.dtype).tiny)


def _slices(total: int, length: int) -> list[slice]:
    return [slice(first, first + length) for first in range(0, total, max(length, 1))]

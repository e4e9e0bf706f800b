"""Keeping the rows that pad a vocabulary out of the loss and every gradient, and the pad token's row untrained."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.loss import NO_WORD
from mc2.core.patching import Feature
from mc2.layers.hosts import facts
from mc2.layers.model_layers import group_of

_ENTROPY, _WHY = "cross_entropy:_VocabParallelCrossEntropy.apply", "smooths over the real words only"
LABEL_SMOOTHING = Feature("label smoothing over a padded vocabulary")  # for good, as the mask is


@dataclasses.dataclass(frozen=True)
class PaddingMask:
    """A forward hook for the output layer. The fused loss makes no logits here, and reads ``words`` instead."""

    words: int

    def __call__(self, layer: Any, args: Any, result: Any) -> None:
        if isinstance(logits := result[0], Tensor):
            first = 0 if logits.shape[-1] == facts(layer).output_size else group_of(layer).rank() * logits.shape[-1]
            # Autograd need not know, and would copy the logits' gradient: a softmax gives these columns none.
            logits.data[..., max(self.words - first, 0) :] = NO_WORD


def words_of(layer: Any) -> int | None:
    return next((hook.words for hook in layer._forward_hooks.values() if isinstance(hook, PaddingMask)), None)


@LABEL_SMOOTHING.wraps(f"megatron.core.tensor_parallel.{_ENTROPY}", _WHY, before="0.21")
@LABEL_SMOOTHING.wraps(f"megatron.core.ops.loss.{_ENTROPY}", _WHY, since="0.21")
def _smoothed(stock: Callable[..., Tensor], logits: Tensor, labels: Tensor, smoothing: float = 0.0, *rest: Any) -> Any:
    """Megatron's label smoothing averages the logarithms of all probabilities, and the padding's are 0.

    Logits without padding keep Megatron's own result.
    """
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region

    if not 0 < smoothing < 1 or not logits.numel():
        return stock(logits, labels, smoothing, *rest)
    # Newer releases pass the group.
    group = (rest[0] if rest else None) or parallel_state.get_tensor_model_parallel_group()
    size = logits.shape[-1]
    # By value, because a caller may have transposed the logits, or divided them by a temperature.
    padding = logits.detach().reshape(-1, size).amax(0) < NO_WORD / 10
    torch.distributed.all_reduce(count := (~padding).sum().int(), group=group)
    if (words := int(count)) == size * group.size():
        return stock(logits, labels, smoothing, *rest)
    real, own = logits.masked_fill(padding, 0), labels - group.rank() * size
    index = own.clamp(0, size - 1)
    at_label = real.gather(-1, index[..., None])[..., 0].float() * (index == own)
    lead = at_label - real.sum(-1, dtype=torch.float32) / words  # of the label's logit over the mean
    lead = reduce_from_tensor_model_parallel_region(lead, *rest[:1])
    return stock(logits, labels, 0.0, *rest) + smoothing * words / (words - 1) * lead


@dataclasses.dataclass(frozen=True)
class PadTokenMask:
    """A forward hook for the embedding, in place of nn.Embedding's ``padding_idx``.

    It acts on the looked-up rows. So it holds wherever the gradient is summed, and a tied output layer's stays whole.
    """

    token: int

    def __call__(self, layer: Any, args: Any, kwargs: Any, rows: Tensor) -> Tensor:
        if not (rows.requires_grad and layer.weight.requires_grad):
            return rows
        ids = args[0] if args else kwargs["input_"]
        if layer.reduce_scatter_embeddings:
            rank = layer.vocab_start_index // layer.num_embeddings_per_partition
            ids = ids.t().narrow(0, rank * len(rows), len(rows))
        return torch.where((ids == self.token)[..., None], rows.detach(), rows)

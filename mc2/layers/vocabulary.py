"""Keeping the rows that pad a vocabulary out of the softmax, and so out of the loss and every gradient."""

import dataclasses
from typing import Any

import torch

from mc2.autograd.loss import NO_WORD
from mc2.layers.model_layers import group_of


@dataclasses.dataclass(frozen=True)
class PaddingMask:
    """A forward hook for the output layer. The fused loss makes no logits here, and reads ``words`` instead."""

    words: int

    def __call__(self, layer: Any, args: Any, result: Any) -> None:
        if isinstance(logits := result[0], torch.Tensor):
            first = 0 if logits.shape[-1] == layer.output_size else group_of(layer).rank() * logits.shape[-1]
            # Autograd need not know, and would copy the logits' gradient: a softmax gives these columns none.
            logits.data[..., max(self.words - first, 0) :] = NO_WORD


def words_of(layer: Any) -> int | None:
    return next((hook.words for hook in layer._forward_hooks.values() if isinstance(hook, PaddingMask)), None)

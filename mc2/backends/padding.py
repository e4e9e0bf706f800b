"""Uneven shards for the backends that move only equal ones."""

import torch
from torch import Tensor

from mc2.core.call import SharedCall


def pad(shard: Tensor, call: SharedCall) -> Tensor:
    """One rank's rows, followed by zeros up to the longest shard."""
    if not call.is_uneven:
        return shard
    return torch.cat([shard, shard.new_zeros(max(call.shards) - len(shard), shard.shape[1])])


def spread(whole: Tensor, call: SharedCall) -> Tensor:
    """Every rank's rows, each padded."""
    return torch.cat([pad(shard, call) for shard in whole.split_with_sizes(call.shards)]) if call.is_uneven else whole


def squeeze(padded: Tensor, call: SharedCall) -> Tensor:
    """The inverse of ``spread``."""
    if not call.is_uneven:
        return padded
    return torch.cat([block[:rows] for block, rows in zip(padded.chunk(len(call.shards)), call.shards, strict=True)])


def trim(padded: Tensor, call: SharedCall) -> Tensor:
    """The inverse of ``pad``."""
    return padded[: call.shards[call.group.rank()]].clone() if call.is_uneven else padded

"""Telling whether a model is the base that an adapter was trained on.

An adapter file has samples, which accept that base in any precision, and fingerprints (fingerprints.py). A job that
resumes needs its base exactly, and has checksums.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mc2.core.errors import Mc2ValueError
from mc2.layers.model_layers import Linear, Model, group_of
from mc2.lora.model_tensors import BY_VOCABULARY, ModelTensor, model_tensors
from mc2.lora.options import Options
from mc2.lora.ranks import from_all

SIZE = 64
# Above what rounding to 16 or 8 bits does to a weight, and far below the 1.4 between two unrelated weights.
_TOLERANCE = 0.1
_STANDARD_ERRORS = 6
_PIECE = 2**22  # values, so that a checksum needs little memory


class Sample(NamedTuple):
    name: str
    is_column: bool
    values: Tensor


def sample(linear: Linear) -> Tensor:
    """The start of the weight's first row or column, whichever is never split. The group's first rank has it."""
    weight, index = linear.layer.weight, (0, slice(SIZE)) if linear.is_column else (slice(SIZE), 0)
    scale = getattr(linear.layer, "weight_scale", None)
    return (weight[index].float() * (1 if scale is None else scale[index[0]])).cpu()


def check(linears: list[Linear], options: Options, tensors: dict[str, Tensor], file: Path) -> None:
    samples = [Sample(x.name, x.is_column, sample(x)) for x in linears if group_of(x.layer).rank() == 0]
    compare(samples, options, tensors, file)


def compare(samples: list[Sample], options: Options, tensors: dict[str, Tensor], file: Path) -> None:
    # A weight that was itself trained comes from the file.
    samples = [x for x in samples if f"{x.name}.weight" not in tensors]
    stored = [tensors[f"{x.name}.base_sample"] for x in samples]
    changes = [x.values - old for x, old in zip(samples, stored, strict=True)]
    if samples and _follows(torch.cat(changes), torch.cat([_update(x, tensors) for x in samples]) * options.scale):
        raise Mc2ValueError(
            f"{file} is already merged into this model's weights, and would count twice. "
            "Use the model as it is, or load the adapter into the base that it was trained on."
        )
    for x, old, change in zip(samples, stored, changes, strict=True):
        if not change.norm() <= _TOLERANCE * old.norm():
            raise Mc2ValueError(
                f"{file} was trained on other base weights: {x.name}.weight differs. Load it into the base model "
                "that it was trained on, after that model's checkpoint is loaded, or pass check_base=False."
            )


def checksums(model: Model, vocabulary: int) -> dict[str, int]:
    """The sum of each frozen tensor's bits as bf16, which no parallel layout changes. Call it on every rank."""
    mine = []
    for entry in model_tensors(model):
        tensor, shard = entry.tensor, 0 if entry.dim is None else entry.group.rank()
        if entry.is_trained or is_split_in_its_own_way(entry):
            continue
        if entry.key.endswith(BY_VOCABULARY):  # the padding follows the tensor-parallel size
            tensor = tensor[: max(0, vocabulary - shard * len(tensor))]
        mine.append((entry.key, shard, sum_of_bits(tensor)))
    totals: Counter[str] = Counter()
    for key, _, checksum in sorted({tuple(found) for theirs in from_all(mine) for found in theirs}):
        totals[key] += checksum
    return dict(totals)


def is_split_in_its_own_way(entry: ModelTensor) -> bool:
    """As grouped experts are."""
    is_split = getattr(entry.tensor, "tensor_model_parallel", False) or not getattr(entry.tensor, "allreduce", True)
    return is_split and entry.dim is None and entry.linear is None


def sum_of_bits(tensor: Tensor) -> int:
    return int(sum(piece.bfloat16().view(torch.int16).long().sum() for piece in tensor.flatten().split(_PIECE)))


def _update(layer: Sample, tensors: dict[str, Tensor]) -> Tensor:
    a, b = (tensors[f"{layer.name}.{name}"].float() for name in ("lora_A", "lora_B"))
    return b[0] @ a[:, :SIZE] if layer.is_column else b[:SIZE] @ a[:, 0]


def _follows(change: Tensor, update: Tensor) -> bool:
    """Whether over half of the update is in the change. Rounding can dwarf both, so this is a least-squares fit."""
    share = change @ update / (update @ update)
    standard_error = (change - share * update).norm() / update.norm() / (len(update) - 1) ** 0.5
    return bool(share > 0.5 and share > _STANDARD_ERRORS * standard_error)

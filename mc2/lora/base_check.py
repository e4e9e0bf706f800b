"""Three ways to tell whether a model is the base that an adapter was trained on. No parallel layout changes them.

samples        in an adapter file    64 values of each adapted layer. They accept the base in any precision.
fingerprints   in an adapter file    one number for each frozen tensor. They notice even a light fine-tune.
checksums      in a checkpoint       one number for each frozen tensor. A resumed job needs exactly the same base.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.core.config import current_settings
from mc2.core.errors import Mc2ValueError
from mc2.layers.model_layers import Linear, Model, group_of, parallel_linears
from mc2.lora.model_tensors import BY_VOCABULARY, model_tensors
from mc2.lora.options import Options
from mc2.lora.ranks import from_all

SIZE = 64
# Above what rounding to 16 or 8 bits does to a weight, and far below the 1.4 between two unrelated weights.
_TOLERANCE = 0.1
_STANDARD_ERRORS = 6
_BLOCK = 2**22  # values that are summed at a time, so that a checksum needs little memory
_LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
_SCALE_ERROR = 3e-7  # a device may round a scale's last bit another way


class Sample(NamedTuple):
    name: str
    is_column: bool
    values: Tensor


class Fingerprint(NamedTuple):
    """For the kinds ``"bits"`` and ``"fp16 bits"``, ``total`` is the sum of the values' bits as bf16.

    For ``"peaks"``, it is the sum of each row's largest magnitude, which is all that eight bits keep exactly.
    """

    kind: str
    total: float
    words: int  # if the tensor has a row for each token: the rows up to the last that is not zero

    def fits(self, parts: list[Tensor]) -> bool:
        """Whether it can come from the tensor that has these rows, in any dtype that a model may have had."""
        if self.kind == "peaks":
            peaks = torch.cat([part.abs().amax(1) for part in parts])
            totals = (float(peaks.to(dtype).double().sum()) for dtype in (torch.float32, torch.bfloat16, torch.float16))
            return any(abs(total - self.total) <= _SCALE_ERROR * total + 1e-20 for total in totals)
        dtypes = (None, torch.float16)
        return any(sum(_sum_of_bits(x.to(dtype or x.dtype)) for x in parts) == self.total for dtype in dtypes)

    def contradicts(self, other: "Fingerprint") -> bool:
        """Two of the kind ``peaks`` never do, because neither records its model's dtype."""
        return self.kind == other.kind != "peaks" and self.words == other.words and self.total != other.total


Fingerprints = dict[str, Fingerprint]


def sample(linear: Linear) -> Tensor:
    """The start of the weight's first row or column, whichever is never split. The group's first rank has it."""
    weight, index = linear.layer.weight, (0, slice(SIZE)) if linear.is_column else (slice(SIZE), 0)
    scale = getattr(linear.layer, "weight_scale", None)
    return (weight[index].float() * (1 if scale is None else scale[index[0]])).cpu()


def samples(linears: list[Linear]) -> list[Sample]:
    return [Sample(x.name, x.is_column, sample(x)) for x in linears if group_of(x.layer).rank() == 0]


def compare_samples(samples: list[Sample], options: Options, tensors: dict[str, Tensor], file: Path) -> None:
    # A weight that was itself trained comes from the file.
    samples = [x for x in samples if f"{x.name}.weight" not in tensors]
    stored = [tensors[f"{x.name}.base_sample"] for x in samples]
    changes = [x.values - old for x, old in zip(samples, stored, strict=True)]
    if samples and _holds_update(torch.cat(changes), torch.cat([_update(x, tensors) for x in samples]) * options.scale):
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


def _update(layer: Sample, tensors: dict[str, Tensor]) -> Tensor:
    a, b = (tensors[f"{layer.name}.{name}"].float() for name in ("lora_A", "lora_B"))
    return b[0] @ a[:, :SIZE] if layer.is_column else b[:SIZE] @ a[:, 0]


def _holds_update(change: Tensor, update: Tensor) -> bool:
    """Whether over half of the update is in the change. Rounding can be far larger, so use least squares."""
    share = change @ update / (update @ update)
    standard_error = (change - share * update).norm() / update.norm() / (len(update) - 1) ** 0.5
    return bool(share > 0.5 and share > _STANDARD_ERRORS * standard_error)


def fingerprints_from_json(stored: Any) -> Fingerprints:
    try:
        return {key: Fingerprint(str(kind), total + 0, int(words)) for key, (kind, total, words) in stored.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise Mc2ValueError(f"its record of the base is damaged ({error}). Copy or save it again.") from error


@torch.no_grad()
def fingerprints(model: Model, without: set[str]) -> Fingerprints:
    """Call it on every rank. Each gets the fingerprints of the whole model."""
    mine = [
        (key, shard, _shard_fingerprint(key, shard, x, scale))
        for key, shard, x, scale in _shards(model)
        if key not in without
    ]
    distinct = {(key, shard): fingerprint for theirs in from_all(mine) for key, shard, fingerprint in theirs}
    found: Fingerprints = {}
    for (key, _), (kind, total, words) in sorted(distinct.items()):
        _, so_far, most = found.get(key, (kind, 0, 0))
        found[key] = Fingerprint(kind, so_far + total, max(most, words))
    return found


def _shards(model: Model) -> Iterator[tuple[str, int, Tensor, Tensor | None]]:
    """Each parameter's key, this rank's number among those that split it, its values, and any eight-bit scales."""
    linears = [x for x in parallel_linears(model, current_settings().grouped_experts) if not x.is_tied]
    for linear in linears:  # a grouped expert's weight is no parameter
        scale = getattr(linear.layer, "weight_scale", None)
        shard = group_of(linear.layer).rank() if scale is None or linear.is_column else 0  # a row layer's are whole
        yield f"{linear.name}.weight", shard, linear.layer.weight, scale
    done = {f"{linear.name}.weight" for linear in linears}
    for entry in model_tensors(model):
        is_base = isinstance(entry.tensor, torch.nn.Parameter) and ".lora_" not in entry.key
        if is_base and entry.key not in done and not entry.has_unknown_split:
            yield entry.key, entry.shard, entry.tensor, None


def _shard_fingerprint(key: str, shard: int, tensor: Tensor, scale: Tensor | None) -> Fingerprint:
    words = 0
    if key.endswith(BY_VOCABULARY):
        used = (tensor.reshape(len(tensor), -1).any(1) if scale is None else scale > 1e-30).nonzero()
        words = shard * len(tensor) + int(used[-1]) + 1 if len(used) else 0
    if scale is not None:
        return Fingerprint("peaks", float(scale.cpu().double().sum()) * _LARGEST[tensor.dtype], words)
    return Fingerprint("fp16 bits" if tensor.dtype == torch.float16 else "bits", _sum_of_bits(tensor), words)


def checksums(model: Model, vocabulary: int) -> dict[str, int]:
    """The sum of each frozen tensor's bits as bf16. Call it on every rank."""
    mine = []
    for entry in model_tensors(model):
        if entry.is_trained or entry.has_unknown_split:
            continue
        tensor = entry.tensor
        if entry.key.endswith(BY_VOCABULARY):  # the padding depends on the tensor-parallel size
            tensor = tensor[: max(0, vocabulary - entry.shard * len(tensor))]
        mine.append((entry.key, entry.shard, _sum_of_bits(tensor)))
    totals: Counter[str] = Counter()
    for key, _, checksum in sorted({tuple(found) for theirs in from_all(mine) for found in theirs}):
        totals[key] += checksum
    return dict(totals)


def _sum_of_bits(tensor: Tensor) -> int:
    return int(sum(block.bfloat16().view(torch.int16).long().sum() for block in tensor.flatten().split(_BLOCK)))

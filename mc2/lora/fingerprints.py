"""A number for each tensor of the base, which tells a model even from its own lightly trained descendant.

No parallel layout changes it. It covers the layers without adapters too, which have no sample.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.core.config import current_settings
from mc2.core.errors import Mc2ValueError
from mc2.layers.model_layers import Model, group_of, parallel_linears
from mc2.lora.base_check import is_split_in_its_own_way, sum_of_bits
from mc2.lora.model_tensors import BY_VOCABULARY, model_tensors
from mc2.lora.ranks import from_all

_LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
_SCALE_ERROR = 3e-7  # a device may round a scale's last bit another way


class Fingerprint(NamedTuple):
    """Of ``"bits"`` or ``"fp16 bits"``, the sum of the values' bits as bf16. Of ``"peaks"``, that of the rows' largest
    magnitudes, which are all that eight bits keep exactly.
    """

    kind: str
    total: float
    words: int  # of a tensor with a row for each word: up to the last row that is not zero, padding included

    def fits(self, parts: list[Tensor]) -> bool:
        """Whether it can come from the tensor that has these rows, in any dtype that a model may have had."""
        if self.kind == "peaks":
            peaks = torch.cat([part.abs().amax(1) for part in parts])
            totals = (float(peaks.to(dtype).double().sum()) for dtype in (torch.float32, torch.bfloat16, torch.float16))
            return any(abs(total - self.total) <= _SCALE_ERROR * total + 1e-20 for total in totals)
        return any(
            sum(sum_of_bits(x.to(dtype or x.dtype)) for x in parts) == self.total for dtype in (None, torch.half)
        )

    def contradicts(self, other: "Fingerprint") -> bool:
        """Peaks cannot, since neither says in which dtype its model was."""
        return self.kind == other.kind != "peaks" and self.words == other.words and self.total != other.total


Fingerprints = dict[str, Fingerprint]


def from_json(stored: Any) -> Fingerprints:
    try:
        return {key: Fingerprint(str(kind), total + 0, int(words)) for key, (kind, total, words) in stored.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise Mc2ValueError(f"its record of the base is damaged ({error}). Copy or save it again.") from error


@torch.no_grad()
def of_model(model: Model, without: set[str]) -> Fingerprints:
    """Call it on every rank. Each gets those of the whole model."""
    mine = [
        (key, shard, *_of_shard(key, shard, x, scale)) for key, shard, x, scale in _shards(model) if key not in without
    ]
    found: Fingerprints = {}
    for (key, _), (kind, total, words) in sorted({(x[0], x[1]): x[2:] for xs in from_all(mine) for x in xs}.items()):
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
        if is_base and entry.key not in done and not is_split_in_its_own_way(entry):
            yield entry.key, 0 if entry.dim is None else entry.group.rank(), entry.tensor, None


def _of_shard(key: str, shard: int, tensor: Tensor, scale: Tensor | None) -> Fingerprint:
    words = 0
    if key.endswith(BY_VOCABULARY):
        used = (tensor.reshape(len(tensor), -1).any(1) if scale is None else scale > 1e-30).nonzero()
        words = shard * len(tensor) + int(used[-1]) + 1 if len(used) else 0
    if scale is not None:
        return Fingerprint("peaks", float(scale.cpu().double().sum()) * _LARGEST[tensor.dtype], words)
    return Fingerprint("fp16 bits" if tensor.dtype == torch.float16 else "bits", sum_of_bits(tensor), words)

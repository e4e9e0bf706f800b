"""Reading Megatron's ``attention_mask`` and ``packed_seq_params`` as a ``Visibility``.

Most masks only mark the future, documents or padding. Fused kernels are faster when told so than when given the mask.
"""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mc2.backends import attention
from mc2.core.errors import Mc2ValueError
from mc2.core.visibility import CAUSAL, EVERYTHING, Band, Visibility


class _Reading(NamedTuple):
    lengths: list[list[int]] | None  # of the sequences in each row of the mask, if it marks nothing else
    hides_the_future: bool


def visibility(layer: Any, query: Tensor, key: Tensor, band: Band, mask: Tensor | None, packing: Any) -> Visibility:
    """``band`` is the layer's own. With neither a mask nor packing, no tensor's values are read."""
    (queries, batch), keys = query.shape[:2], len(key)
    packed = None if packing is None else _packed_sequences(packing, queries, keys)
    if mask is None:
        return Visibility(band, packed)
    mask = _checked(mask, (batch, query.shape[2], queries, keys))
    is_padding = mask.shape[2] == 1
    can_be_read = not (mask.is_meta or torch.compiler.is_compiling())
    reading = _Reading(None, False)
    # In cross-attention, the keys' padding says nothing of the queries.
    if can_be_read and queries == keys > 1 and mask.numel() and not (is_padding and layer.attention_type == "cross"):
        reading = _last_mask.read(layer, mask.expand(-1, -1, -1, keys), band.after == 0)
    if reading.lengths is not None:
        lengths = list(itertools.chain(*reading.lengths)) * (batch // len(mask))
        if len(lengths) == batch or (packed and _lie_within(packed, lengths)):
            return Visibility(band, packed)
        if packed is None:
            return Visibility(band, [(length, length) for length in lengths])
    if band == CAUSAL and not (layer.window or is_padding or reading.hides_the_future):
        band = EVERYTHING  # as in Megatron, a row for each query may show it the future
    return Visibility(band, packed, mask.expand(-1, -1, queries, keys))


def _checked(mask: Any, shape: tuple[int, ...]) -> Tensor:
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() <= 4:
        whole = mask[(None,) * (4 - mask.dim())]
        if all(size in (1, wanted) for size, wanted in zip(whole.shape, shape, strict=True)):
            return whole
    found = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
    raise Mc2ValueError(
        f"attention_mask is {found}. It must be bool, true where a key is hidden, and fit [batch, heads, queries, "
        f"keys] = {list(shape)}. For a tokenizer's mask, pass `(mask == 0)[:, None, None]`. Without padding, pass None."
    )


def _lie_within(packed: list[tuple[int, int]], lengths: list[int]) -> bool:
    ends = set(itertools.accumulate(queries for queries, _ in packed))
    return all(queries == keys for queries, keys in packed) and ends.issuperset(itertools.accumulate(lengths))


def _packed_sequences(packing: Any, queries: int, keys: int) -> list[tuple[int, int]]:
    """The padding after each sequence, and after the last, counts as a sequence of its own."""
    sides = [_packed_lengths(packing, "cu_seqlens_q", queries), _packed_lengths(packing, "cu_seqlens_kv", keys)]
    if len(sides[0]) != len(sides[1]):
        raise Mc2ValueError("cu_seqlens_q and cu_seqlens_kv count different numbers of sequences. Make them alike.")
    return [pair for pair in zip(*sides, strict=True) if any(pair)]


def _packed_lengths(packing: Any, name: str, tokens: int) -> list[int]:
    given, padded = getattr(packing, name), getattr(packing, f"{name}_padded")
    ends = [] if given is None else torch.as_tensor(given).flatten().tolist()
    starts = ends if padded is None else torch.as_tensor(padded).flatten().tolist()
    if ends[:1] == starts[:1] == [0] and len(ends) == len(starts):
        real, slots = ([b - a for a, b in itertools.pairwise(offsets)] for offsets in (ends, starts))
        lengths = [length for used, slot in zip(real, slots, strict=True) for length in (used, slot - used)]
        if min(lengths := [*lengths, tokens - starts[-1]]) >= 0:
            return lengths
    raise Mc2ValueError(
        f"packed_seq_params has {name} = {given}{'' if padded is None else f', padded to {padded}'}. Give the running "
        f"sums of the sequences' lengths, from 0 to at most the batch's {tokens} tokens."
    )


class _LastMask:
    """Reading a mask waits for the device, so the layers of one pass share a reading.

    A layer that comes again begins another pass, and reads again: a collective can refill a tensor unseen.
    """

    def __init__(self) -> None:
        self._key: tuple[Any, ...] = ()
        self._layers: set[int] = set()
        self._reading = _Reading(None, False)

    def read(self, layer: Any, mask: Tensor, is_causal: bool) -> _Reading:
        version = None if mask.is_inference() else mask._version
        # Recompute gives each layer another tensor on the same storage. A dead reference equals no other.
        place = weakref.ref(mask.untyped_storage()), mask.storage_offset(), mask.shape, mask.stride()
        if (key := (*place, version, is_causal)) != self._key or id(layer) in self._layers:
            self._reading = _read_padding(mask) if mask.shape[2] == 1 else _read_square(mask, is_causal)
            self._key, self._layers = key, set()
        self._layers.add(id(layer))
        return self._reading


def _read_padding(mask: Tensor) -> _Reading:
    """Padding at either end becomes a sequence of its own. Padding between real tokens needs the mask."""
    rows = [[(is_pad, len(list(run))) for is_pad, run in itertools.groupby(row)] for row in mask[:, 0, 0].tolist()]
    if mask.shape[1] > 1 or any(sum(not is_pad for is_pad, _ in runs) > 1 for runs in rows):
        return _Reading(None, False)
    return _Reading([[length for _, length in runs] for runs in rows], False)


def _read_square(mask: Tensor, is_causal: bool) -> _Reading:
    """Guess the sequences from two diagonals, and then compare the whole mask with the guess, a block at a time."""
    length, is_pad = mask.shape[-1], mask[:, :1].diagonal(0, 2, 3)
    begins = mask[:, :1].diagonal(-1, 2, 3) & ~(is_pad[..., 1:] & is_pad[..., :-1])
    sequence = F.pad(begins.cumsum(-1, dtype=torch.int32), (1, 0))
    faults = mask.new_zeros(2)
    for start in range(0, length, attention.BLOCK):
        rows = slice(start, start + attention.BLOCK)
        block, future = mask[:, :, rows], CAUSAL.hidden(length, length, mask.device, rows)
        guess = (sequence[..., rows, None] != sequence[..., None, :]) | is_pad[..., rows, None]
        faults |= torch.stack([(block != (guess | future if is_causal else guess)).any(), (future & ~block).any()])
    differs, shows_the_future = faults.tolist()
    lengths = (
        None if differs else [[len(list(run)) for _, run in itertools.groupby(x)] for x in sequence[:, 0].tolist()]
    )
    return _Reading(lengths, not shows_the_future)


_last_mask = _LastMask()

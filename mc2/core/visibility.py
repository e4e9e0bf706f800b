"""Which keys each query of an attention sees."""

from typing import NamedTuple

import torch
from torch import Tensor


class Band(NamedTuple):
    """A query sees this many keys before and after its own position. None is no limit.

    The last query has the last key's position, so queries that follow a cache need no other band.
    """

    before: int | None = None
    after: int | None = None

    def within(self, queries: int, keys: int) -> "Band":
        """Without the limits that hide nothing at these lengths."""
        return Band(
            None if self.before is None or self.before >= keys - 1 else self.before,
            None if self.after is None or self.after >= queries - 1 else self.after,
        )

    def around(self, rows: slice, queries: int, keys: int) -> tuple[slice, "Band"]:
        """The keys that some consecutive queries see, and the band between those alone."""
        first, end = rows.start + keys - queries, rows.stop + keys - queries
        start = 0 if self.before is None else max(0, first - self.before)
        stop = keys if self.after is None else max(0, min(keys, end + self.after))
        shift = end - stop
        band = Band(
            None if self.before is None else self.before - shift, None if self.after is None else self.after + shift
        )
        return slice(start, stop), band.within(rows.stop - rows.start, stop - start)

    def hidden(self, queries: int, keys: int, device: torch.device, rows: slice = slice(None)) -> Tensor:
        """``[rows, keys]``, true where a key is outside the band."""
        own = torch.arange(keys - queries, keys, dtype=torch.int32, device=device)[rows, None]
        positions = torch.arange(keys, dtype=torch.int32, device=device)
        before, after = (queries + keys if limit is None else limit for limit in self)
        return (positions < own - before) | (positions > own + after)


EVERYTHING, CAUSAL = Band(), Band(after=0)


class Visibility(NamedTuple):
    """A query sees a key that is in its band, in its sequence, and not hidden by the mask."""

    band: Band
    # Each sequence's number of queries and of keys, through one row of the batch after another. None is a row each.
    sequences: list[tuple[int, int]] | None = None
    # [batch or 1, heads or 1, queries, keys], true where hidden. With sequences, the batch has one row.
    mask: Tensor | None = None

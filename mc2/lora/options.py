"""An adapter's options."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mc2.core.config import Settings
from mc2.core.errors import Mc2ValueError

DEFAULT_TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")


@dataclasses.dataclass(frozen=True)
class Options:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def checked_options(rank: Any, alpha: Any, dropout: Any, targets: str | Sequence[str] | None) -> Options:
    """The arguments of ``inject`` are checked by the rules of the matching settings."""
    if rank is None:
        raise Mc2ValueError("a LoRA rank must be a whole number of 1 or more, not None.")
    Settings(lora_rank=rank, lora_alpha=alpha, lora_dropout=dropout, lora_targets=targets)
    names = targets.replace(",", " ").split() if isinstance(targets, str) else targets or DEFAULT_TARGETS
    return Options(rank, rank if alpha is None else alpha, dropout, tuple(names))

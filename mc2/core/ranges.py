"""What a profile is told of each call and of its phases. Outside a profile, a phase is one shared no-op."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from mc2.core.call import BackendPlan, SharedCall

WAIT = "wait"
"""The phase in which the device does nothing but wait for a transfer."""


class Observer(Protocol):
    def call(self, call: SharedCall, plan: BackendPlan, layer: str, is_new: bool) -> AbstractContextManager[None]:
        """Around a call. One that starts and waits apart has two ranges, of which the first ``is_new``."""

    def phase(self, name: str) -> AbstractContextManager[None]: ...

    def fell_back(self, call: SharedCall, layer: str) -> None:
        """Another package's code makes this transfer."""

    def note_experts(self, counts: Sequence[int]) -> None:
        """The rows that each local expert multiplies, in the fused operator that is running."""


observer: Observer | None = None
"""Set while a profile runs."""


class _Nothing:
    # A builtin that takes any arguments and gives a false value. nullcontext would cost two calls of Python code.
    __enter__ = __exit__ = "".format


_NOTHING: Any = _Nothing()


def phase(name: str) -> AbstractContextManager[object]:
    return _NOTHING if observer is None else observer.phase(name)

"""Named ranges for the profiler. Outside ``mc2.profile()`` they are one shared no-op."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch.profiler import record_function

from mc2.core.call import BackendPlan, SharedCall

observer: Callable[[SharedCall, BackendPlan], AbstractContextManager[None]] | None = None
"""Set while a profile runs."""

_NOTHING = nullcontext()


def whole_call(call: SharedCall, plan: BackendPlan) -> AbstractContextManager[object]:
    return _NOTHING if observer is None else observer(call, plan)


def phase(name: str) -> AbstractContextManager[object]:
    return _NOTHING if observer is None else record_function("mc2." + name)

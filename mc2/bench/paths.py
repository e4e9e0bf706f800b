"""Names the path that some work took, in a few words."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

_BARE = ("all_gather", "reduce_scatter")
# Words in the names of torch.distributed's operators.
_TRANSFERS = {
    "allgather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "alltoall": "all-to-all",
    "send": "send",
}


def summary(entries: Iterable[Any]) -> str:
    """The distinct paths of a report's transfers, as in "ascend + pipelined (collective x1)"."""
    plans: dict[str, list[str]] = {}
    # An adapter's own transfer may be a plain collective before an operator.
    moved = [e for e in entries if e.bytes and (e.backend != "reference" or e.operation not in _BARE)]
    for backend, _, plan in sorted({entry.path.partition(" ") for entry in moved}):
        plans.setdefault(backend, []).append(plan.strip("()"))
    return " + ".join(f"{backend} ({', '.join(each)})".removesuffix(" ()") for backend, each in plans.items())


def plain(run: Callable[[], object]) -> str:
    """The path of work that does not reach mc2's report, as in "torch (all-gather)". It runs the work once."""
    with _Operators() as seen:
        run()
    transfers = [name for word, name in _TRANSFERS.items() if any(word in operator for operator in seen.names)]
    return f"torch ({', '.join(transfers)})" if transfers else "torch"


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(str(func))
        return func(*args, **(kwargs or {}))

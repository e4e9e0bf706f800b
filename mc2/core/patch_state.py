"""What is patched, and how to undo it.

It is kept out of ``patches/``, of which ``import patches`` in a checkout would load a second copy.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import wrapt

undo: ExitStack | None = None
"""Restores Megatron when closed. None while mc2 is disabled."""

linear_wrappers: dict[str, Any] = {}
"""What stands for Megatron's two linear functions while mc2 is enabled."""

applied_for_good: set[str] = set()
"""The names of the device patches in place. They last as long as the process."""

reached: set[int] | None = None
"""The ids of the layers and weights whose calls have come to mc2. None except while the first step is watched."""

_ABSENT = object()


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until ``stack`` closes."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    @stack.callback
    def restore() -> None:
        # A patch that was laid over ours stays. Ours, beneath it, passes calls through once mc2 is disabled.
        if vars(owner).get(name) is not value:
            return
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def when_imported(stack: ExitStack, name: str, patch: Callable[[ExitStack, ModuleType], None]) -> None:
    """Patch a module now, or as soon as it is imported, until ``stack`` closes."""
    waiting = [stack.enter_context(ExitStack())]
    stack.callback(waiting.clear)  # a hook cannot be taken back
    wrapt.register_post_import_hook(lambda module: patch(waiting[0], module) if waiting else None, name)


def first_time(name: str) -> bool:
    fresh = name not in applied_for_good
    applied_for_good.add(name)
    return fresh

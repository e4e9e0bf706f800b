"""Running a package's own module with some of it replaced, for one call."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module


def copy_with(module: Any, **attributes: Any) -> Any:
    """A ``self`` for the module's own ``forward``. It shares the parameters, and a recomputation keeps it."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def call_as(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the module with another ``forward``. Its hooks run, and Megatron's DDP waits for the weights in one."""
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        return Module.__call__(module, *args, **kwargs)
    finally:
        del vars(module)["forward"]
        if earlier is not None:
            vars(module)["forward"] = earlier


def is_watched(module: Any) -> bool:
    """Whether other code expects to see the module's usual result, or has put a ``forward`` of its own on it."""
    own = vars(module)
    return bool(own["_forward_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"] or "forward" in own)


def home_of(function: Any) -> str:
    """The module that defines a function. ``functools.wraps`` copies ``__module__``, but not the globals."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home == "megatron.core.utils" and hasattr(function, "__wrapped__"):  # its decorators only profile or warn
        return home_of(function.__wrapped__)
    return home

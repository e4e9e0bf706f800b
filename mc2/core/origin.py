"""Whose code this is. Every look into a function's globals, its bytecode or the call stack is here."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_OWN = {"megatron", "torch", *sys.stdlib_module_names}  # all but the first only wrap Megatron's code


def replaced_by(*code: Any, known: tuple[str, ...] = ()) -> str | None:
    """Is this still Megatron's own code? If not, the module that has replaced or wrapped it.

    ``code`` is functions, classes and modules. ``known`` names the modules whose replacements compute the same.
    """
    for function in _functions(*code):
        while function is not None:
            module = defining_module(function)
            if module.partition(".")[0] not in _OWN and not module.startswith(known):
                return module or "another package"
            function = getattr(function, "__wrapped__", None)
    return None


def defining_module(function: Any) -> str:
    """``functools.wraps`` copies ``__module__``, but not the globals. Wrappers that change nothing are seen through."""
    return _module_of(unwrapped(function))


def unwrapped(function: Any) -> Any:
    """Without mc2's wrappers, and without Megatron's decorators, which only profile or warn."""
    while _module_of(function).startswith(("mc2.", "megatron.core.utils")) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def names_read(function: Any) -> frozenset[str]:
    """The attributes and the globals that it reads."""
    return frozenset(unwrapped(function).__code__.co_names)


@functools.cache
def own_class(cls: type, module: str) -> Any:
    """The module's own class, even if another package has put a subclass under its name."""
    return next((base for base in cls.__mro__ if base.__module__ == module), cls)


def caller() -> FrameType:
    """The code that called the function that asks."""
    return sys._getframe(2)


def is_megatrons(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("megatron", "mindspeed"))


def _module_of(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def _functions(*code: Any) -> Iterator[Any]:
    for item in code:
        if inspect.ismodule(item) or inspect.isclass(item):
            members = (getattr(member, "__func__", member) for name, member in vars(item).items() if name[:2] != "__")
            is_module = inspect.ismodule(item)
            yield from _functions(*(x for x in members if inspect.isfunction(x) or (is_module and inspect.isclass(x))))
        else:
            yield item

"""Whether the code that a fused call would skip is still Megatron's own."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from mc2.core.modules import defining_module

_OWN = {"megatron", "torch", "mc2", *sys.stdlib_module_names}  # all but the first only wrap it


def replaced_by(*code: Any, known: tuple[str, ...] = ()) -> str | None:
    """The module that has replaced or wrapped any of these functions, classes and modules, if one has.

    ``known`` names the modules whose replacements compute the same.
    """
    for function in _functions(*code):
        while function is not None:
            home = defining_module(function)
            if home.partition(".")[0] not in _OWN and not home.startswith(known):
                return home or "another package"
            function = getattr(function, "__wrapped__", None)
    return None


def _functions(*code: Any) -> Iterator[Any]:
    for item in code:
        if inspect.ismodule(item) or inspect.isclass(item):
            members = (getattr(member, "__func__", member) for name, member in vars(item).items() if name[:2] != "__")
            yield from _functions(*(x for x in members if inspect.isfunction(x) or _is_inner_class(x, item)))
        else:
            yield item


def _is_inner_class(member: Any, owner: Any) -> bool:
    return inspect.isclass(member) and inspect.ismodule(owner)

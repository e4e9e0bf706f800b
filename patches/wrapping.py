"""Wrapping another package's functions. A wrapper is wrapt's: it takes the function, None, the args and the kwargs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import wrapt

from .linears import rebind

Wrapper = Callable[..., Any]


def wrap_once_imported(module: str, name: str, wrapper: Wrapper) -> None:
    wrapt.register_post_import_hook(lambda imported: wrapt.wrap_function_wrapper(imported, name, wrapper), module)


def wrap_everywhere(module: Any, name: str, wrapper: Wrapper) -> None:
    """In every module that has imported the function by name, too."""
    function = getattr(module, name)
    rebind({name: function}, {name: wrapt.FunctionWrapper(function, wrapper)})


@contextmanager
def wrapped(module: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    function = getattr(module, name)
    wrap_everywhere(module, name, wrapper)
    try:
        yield
    finally:
        rebind({name: getattr(module, name)}, {name: function})

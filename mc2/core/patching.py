"""The one module that changes other packages. Each feature declares its patches; ``patches/table.py`` lists them."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, TypeVar

import wrapt

from mc2.core.arguments import flag_of
from mc2.core.config import current_settings
from mc2.core.errors import Mc2RuntimeError
from mc2.core.log import warn_once
from mc2.core.origin import own_class

APPLIED, WAITING, NOT_NEEDED, MISSING, OFF = "applied", "waits for its import", "not needed here", "MISSING", "off"
REGISTER_MODULE = "torch.nn.modules.module:register_module_module_registration_hook"
BEFORE_A_STEP = "torch.optim.optimizer:register_optimizer_step_pre_hook"
_ABSENT = object()
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Patch:
    target: str  # "module:function" or "module:Class.attribute"
    change: Callable[..., Any]  # takes what stands there, and gives what should
    why: str
    since: str = "0.0"  # the first release of Megatron that has the target
    before: str = "99.0"  # the first that no longer has it
    when: Callable[[Any], object] = bool  # takes the module, and says whether it needs the patch
    adds: bool = False  # whether the target may be absent. ``change`` then gets None
    everywhere: bool = False  # also in each module that has imported the function, or each subclass with that method

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def is_for_this_release(self) -> bool:
        if not self.module.startswith("megatron."):
            return True
        return _numbers(self.since) <= _numbers(_megatron_version()) < _numbers(self.before)

    def locate(self, module: ModuleType) -> tuple[Any, str]:
        """The target's owner and its name there. If it is missing, this raises AttributeError."""
        *path, name = self.target.partition(":")[2].split(".")
        owner = own_class(getattr(module, path[0]), self.module) if path else module
        if not self.adds:
            getattr(owner, name)
        return owner, name

    def install(self, undo: ExitStack, owner: Any, name: str) -> None:
        if isinstance(owner, type):
            return self._install_in_class(undo, owner, name)
        stock = getattr(owner, name, None)
        replace(undo, owner, name, ours := self.change(stock))
        if self.everywhere:
            _rebind(name, stock, ours)
            undo.callback(_rebind, name, ours, stock)

    def _install_in_class(self, undo: ExitStack, cls: Any, name: str) -> None:
        def inherited(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(cls, instance), name)(*args, **kwargs)

        def patch_subclass(subclass: Any, /, **options: Any) -> None:
            super(cls, subclass).__init_subclass__(**options)
            patch_overrides(subclass)

        def patch_overrides(subclass: Any) -> None:
            if name in vars(subclass):
                replace(undo, subclass, name, self.change(vars(subclass)[name]))
            for later in subclass.__subclasses__():
                patch_overrides(later)

        stock = inspect.getattr_static(cls, name, None)
        if self.everywhere:
            patch_overrides(cls)
            replace(undo, cls, "__init_subclass__", classmethod(patch_subclass))
        elif isinstance(stock, staticmethod | classmethod):
            replace(undo, cls, name, staticmethod(self.change(getattr(cls, name))))
        else:  # a base's method is looked up at each call: a subclass may have more bases, and they may be patched
            is_inherited = name not in vars(cls) and inspect.isfunction(stock)
            replace(undo, cls, name, self.change(inherited if is_inherited else stock))


class Hook(Patch):
    """The target is one of torch's functions that register a global hook, and ``change`` is that hook."""

    def install(self, undo: ExitStack, owner: Any, name: str) -> None:
        undo.callback(getattr(owner, name)(self.change).remove)


def around(wrapper: Callable[..., Any]) -> Callable[[Any], Any]:
    """A ``change`` that calls ``wrapper`` with the stock function, and then that function's arguments."""

    def change(stock: Any) -> Any:
        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        return patched

    return change


def put(value: Any) -> Callable[[Any], Any]:
    """A ``change`` that has no use for what stood there."""
    return lambda stock: value


@dataclasses.dataclass(eq=False)
class Feature:
    """Patches that are applied together. They stay for good unless ``undo`` is called."""

    name: str
    patches: list[Patch] = dataclasses.field(default_factory=list)
    asked_by: Sequence[str] = ()  # the settings that make a missing target an error, and not a warning
    states: dict[Patch, str] = dataclasses.field(default_factory=dict, init=False)
    _undo: ExitStack | None = dataclasses.field(default=None, init=False)

    def wraps(self, target: str, why: str, **options: Any) -> Callable[[Function], Function]:
        """Declare a patch by decorating its wrapper, which takes the stock function and then its arguments."""
        return lambda wrapper: self._declare(Patch(target, around(wrapper), why, **options), wrapper)

    def hooks(self, target: str, why: str) -> Callable[[Function], Function]:
        return lambda hook: self._declare(Hook(target, hook, why), hook)

    def _declare(self, patch: Patch, function: Function) -> Function:
        self.patches.append(patch)
        return function

    @property
    def is_applied(self) -> bool:
        return self._undo is not None

    def apply(self) -> None:
        """Patch each module now, or as soon as it is imported. Nothing is imported for it."""
        if self._undo is None:
            self._undo, self.states = ExitStack(), dict.fromkeys(self.patches, WAITING)
            for patch in self.patches:
                when_imported(patch.module, functools.partial(self._install, self._undo, patch))
                if patch.module.startswith("megatron.") and patch.module not in sys.modules:
                    package = ".".join(patch.module.split(".")[:2])
                    when_imported(package, functools.partial(self._look_for_module, self._undo, patch))
        for patch in (patch for patch, state in self.states.items() if state == MISSING):
            self._lose(patch)  # a later setting may ask for the feature

    def undo(self) -> None:
        undo, self._undo, self.states = self._undo, None, {}
        if undo is not None:
            undo.close()

    def _install(self, undo: ExitStack, patch: Patch, module: ModuleType) -> None:
        if undo is not self._undo:  # a hook on an import cannot be taken back
            return
        try:
            place = patch.locate(module) if patch.is_for_this_release() and patch.when(module) else None
        except AttributeError:
            return self._lose(patch)
        if place:
            patch.install(undo, *place)
        self.states[patch] = APPLIED if place else NOT_NEEDED

    def _look_for_module(self, undo: ExitStack, patch: Patch, package: ModuleType) -> None:
        if undo is not self._undo or self.states[patch] != WAITING:
            return
        if not patch.is_for_this_release():
            self.states[patch] = NOT_NEEDED
        elif patch.module not in sys.modules and not _has_module(package, patch.module):
            self._lose(patch)

    def _lose(self, patch: Patch) -> None:
        self.states[patch] = MISSING
        package = (
            f"megatron-core {_megatron_version()}" if patch.module.startswith("megatron.") else "this installation"
        )
        problem = f"{self.name} is off, because {package} has no {patch.target}."
        if asked := [name for name in self.asked_by if name in current_settings().changed]:
            raise Mc2RuntimeError(
                f"{problem} Use a release that mc2 supports, upgrade mc2, or drop {flag_of(asked[0])}."
            )
        warn_once(f"{problem} Use a release that mc2 supports, or upgrade mc2.")


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Now, if the module is already imported."""
    wrapt.register_post_import_hook(action, name)


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until ``undo`` closes."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    @undo.callback
    def restore() -> None:
        # A patch that was laid over ours stays. Ours, beneath it, passes calls through once mc2 is disabled.
        if vars(owner).get(name) is not value:
            return
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def namespaces_with(name: str, value: Any) -> list[dict[str, Any]]:
    # cffi's libraries pass isinstance and have no namespace, and vars() would make a lazy module load.
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    namespaces = (object.__getattribute__(module, "__dict__") for module in modules)
    return [namespace for namespace in namespaces if namespace.get(name) is value]


def _rebind(name: str, old: Any, new: Any) -> None:
    for namespace in namespaces_with(name, old):
        namespace[name] = new


def _has_module(package: ModuleType, name: str) -> bool:
    """By its files alone. An import could come too early for another package's patches."""
    path = getattr(package, "__path__", None)
    for part in name.split(".")[2:]:
        if not (spec := path and PathFinder.find_spec(part, list(path))):
            return False
        path = spec.submodule_search_locations
    return True


def _megatron_version() -> str:
    return importlib.import_module("megatron.core.package_info").__version__


def _numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]

"""Living with MindSpeed: let its adaptor load first, and never stack on a feature of its that we would bypass."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

_ADAPTORS = ("mindspeed.megatron_adaptor", "mindspeed_llm", "megatron_adaptor")

_FUSES = "fuses the same linears"
_BYPASSED = "changes the linears in a way that mc2 would bypass"
_CONFLICTS = {
    "--use-ascend-mc2": _FUSES,
    "--use-ascend-coc": _FUSES,
    "--unaligned-linear": _BYPASSED,
    "--swap-attention": _BYPASSED,
    "--recompute-in-bubble": _BYPASSED,
    "--recompute-in-advance": _BYPASSED,
    "--moe-fb-overlap": _BYPASSED,
    "--qat-scheme": _BYPASSED,
}
# A word in the name of the module that a patch comes from, and the flags that apply that patch.
_FLAGS_OF_MODULE = {
    "mc2": ("--use-ascend-mc2",),
    "coc": ("--use-ascend-coc",),
    "unaligned": ("--unaligned-linear",),
    "fb_overlap": ("--moe-fb-overlap",),
    "qat": ("--qat-scheme",),
    "memory": ("--swap-attention", "--recompute-in-bubble", "--recompute-in-advance"),
}


def is_installed() -> bool:
    return any(_top(name) in sys.modules or importlib.util.find_spec(_top(name)) for name in _ADAPTORS)


def is_loaded() -> bool:
    return any(name in sys.modules for name in _ADAPTORS)


def after_megatron_and_adaptor(action: Callable[[], None]) -> None:
    """Run ``action`` once the script has imported Megatron, but never in the middle of an adaptor's import.

    It runs again if an adaptor is imported later.
    """
    finished: set[str] = set()

    def on_import(module: ModuleType) -> None:
        finished.add(module.__name__)
        if "megatron.core" in finished and all(name in finished for name in _ADAPTORS if name in sys.modules):
            action()

    for name in (*_ADAPTORS, "megatron.core"):
        wrapt.register_post_import_hook(on_import, name)


def refuse_options(options: Any) -> None:
    """``options`` is parsed arguments, or a Megatron config, into which MindSpeed copies them."""
    for flag in _CONFLICTS:
        if getattr(options, flag[2:].replace("-", "_"), None):
            raise _conflict((flag,))


def refuse_alias(args: Any) -> None:
    """MindSpeed-LLM's parser keeps --use-mc2 under a name of its own, and turns its own fusion on."""
    if getattr(args, "deprecated_use_mc2", False):
        raise RuntimeError(
            "mc2: MindSpeed-LLM has read --use-mc2 as its own --use-ascend-mc2. To use mc2, launch the script through "
            "`mc2 run`, which keeps the flag from it. To use MindSpeed's fusion, drop --use-mc2 for --use-ascend-mc2."
        )


def refuse_flags(argv: list[str]) -> None:
    for word in argv:
        if (flag := word.partition("=")[0]) in _CONFLICTS:
            raise _conflict((flag,))


def refuse_conflicts(layers: ModuleType) -> None:
    """Look at what is patched, which also catches features that were turned on in code."""
    for name in _origins(layers):
        if _top(name) in ("mindspeed", "mindspeed_llm", "megatron_adaptor"):
            flags = next((flags for word, flags in _FLAGS_OF_MODULE.items() if word in name), tuple(_CONFLICTS))
            raise _conflict(flags, f" (its patch is in {name})")


def _origins(layers: ModuleType) -> Iterator[str]:
    """The modules that define the code that a fused call would skip."""
    for name in ("ColumnParallelLinear", "RowParallelLinear"):
        origin = getattr(getattr(layers, name, None), "__module__", "")
        # MindSpeed-LLM also subclasses the layers for reasons of its own, which still reach mc2.
        if any(word in origin for word in _FLAGS_OF_MODULE):
            yield origin
    for name in ("LinearWithGradAccumulationAndAsyncCommunication", "LinearWithFrozenWeight"):
        for method in ("forward", "backward"):
            function = getattr(getattr(layers, name, None), method, None)
            while function is not None:
                # wraps() copies __module__ from the original, but a function's globals are its own.
                yield getattr(function, "__globals__", {}).get("__name__", "")
                yield getattr(function, "__module__", "")
                function = getattr(function, "__wrapped__", None)


def _conflict(flags: tuple[str, ...], evidence: str = "") -> RuntimeError:
    named = " or ".join(flags)
    reason = _CONFLICTS[flags[0]] + evidence
    return RuntimeError(f"mc2: MindSpeed's {named} {reason}. Drop {named}, or drop --use-mc2.")


def _top(module_name: str) -> str:
    return module_name.partition(".")[0]

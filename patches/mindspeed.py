"""Living with MindSpeed: let its adaptor load first, and never stack on its fusion or TransformerEngine's."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mc2.core.config import current_settings
from mc2.core.errors import Mc2RuntimeError
from mc2.core.patching import when_imported

_ADAPTORS = ("mindspeed.megatron_adaptor", "mindspeed_llm", "megatron_adaptor")

# Each flag, and the package of the layers that it puts in place of Megatron's.
_RIVALS = {"--use-ascend-mc2": "mc2_feature", "--use-ascend-coc": "coc_feature"}
_ENGINES_RIVAL = "--tp-comm-overlap"  # TransformerEngine's, NVIDIA's and Ascend's alike
# An adapter makes a transfer of its own beside a layer that falls back.
_NOT_WITH_LORA = {
    "--unaligned-linear": "splits the sequence unevenly",
    "--moe-fb-overlap": "would drop the input gradient of a shared expert's adapter",
}
_BYPASSING = ("--tp-2d", "--lu-lora-final-layer-index")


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
        when_imported(name, on_import)


def refuse_options(options: Any) -> None:
    """``options`` is parsed arguments, or a Megatron config, into which MindSpeed copies them."""
    refuse_flags([flag for flag in (*_RIVALS, _ENGINES_RIVAL, *_NOT_WITH_LORA) if _is_set(options, flag)])


def refuse_alias(args: Any) -> None:
    """MindSpeed-LLM's parser keeps --use-mc2 under a name of its own, and turns its own fusion on."""
    if getattr(args, "deprecated_use_mc2", False):
        raise Mc2RuntimeError(
            "MindSpeed-LLM has read --use-mc2 as its own --use-ascend-mc2. To use mc2, launch the script through "
            "`mc2 run`, which keeps the flag from it. To use MindSpeed's fusion, drop --use-mc2 for --use-ascend-mc2."
        )


def refuse_flags(argv: list[str]) -> None:
    for flag in (word.partition("=")[0] for word in argv):
        if flag in (*_RIVALS, _ENGINES_RIVAL):
            raise _rival(flag)
        if flag in _NOT_WITH_LORA and current_settings().lora_rank is not None:
            raise Mc2RuntimeError(f"MindSpeed's {flag} {_NOT_WITH_LORA[flag]}. Drop {flag}, or drop --mc2-lora-rank.")


def refuse_conflicts(layers: ModuleType) -> None:
    """Look at what is patched, which also catches features that were turned on in code."""
    for name in ("ColumnParallelLinear", "RowParallelLinear"):
        origin = getattr(getattr(layers, name, None), "__module__", "")
        for flag, package in _RIVALS.items():
            if package in origin.split("."):
                raise _rival(flag, f" (its patch is in {origin})")


def bypassing_flag(options: Any) -> str | None:
    """A flag under which MindSpeed multiplies by the linears' weights in code of its own."""
    return next((flag for flag in _BYPASSING if _is_set(options, flag)), None)


def _is_set(options: Any, flag: str) -> bool:
    return bool(getattr(options, flag[2:].replace("-", "_"), None))


def _rival(flag: str, evidence: str = "") -> RuntimeError:
    owner = "TransformerEngine" if flag == _ENGINES_RIVAL else "MindSpeed"
    return Mc2RuntimeError(f"{owner}'s {flag} fuses the same linears{evidence}. Drop {flag}, or drop --use-mc2.")


def _top(module_name: str) -> str:
    return module_name.partition(".")[0]

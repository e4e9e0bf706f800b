"""An adaptor may patch Megatron after mc2 has, and would then replace some of mc2's patches without a word.

Frameworks such as verl call MindSpeed's ``repatch`` once they know the job's options.
"""

from collections.abc import Callable
from typing import Any

from mc2.core.patching import Feature, Patch, around

_MANAGERS = ("mindspeed.patch_utils:MindSpeedPatchesManager", "megatron_adaptor.patches.patch_manager:PatchesManager")


def _beneath_ours(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from mc2.patches.table import UNTIL_DISABLE  # which imports this module

    applied = [feature for feature in UNTIL_DISABLE if feature.is_applied]
    for feature in reversed(applied):
        feature.undo()
    try:
        return stock(*args, **kwargs)
    finally:
        for feature in applied:
            feature.apply()


FEATURE = Feature(
    "the fusion after an adaptor's later patches",
    [
        Patch(f"{manager}.{method}", around(_beneath_ours), "keeps mc2's patches on top of the adaptor's")
        for manager in _MANAGERS
        for method in ("apply_patches", "remove_patches")
    ],
)

"""Lets Megatron, which is written for CUDA, run on the device at hand. ``mc2.enable()`` never calls this."""

import sys
from collections.abc import Callable

from mc2.core import devices

from .. import mindspeed
from . import cpu, npu, without_apex, without_cuda


def adapt_megatron_to(device_type: str) -> None:
    if device_type == "npu" and mindspeed.is_loaded():
        return
    if device_type != "cuda":
        without_cuda.apply()
    if device_type == "cpu":
        cpu.apply()
    elif device_type == "npu":
        npu.apply()
    without_apex.NORM.apply()
    without_apex.FEATURE.apply()


def adapt_script() -> None:
    """Prepare this process for a script that has not been imported yet."""
    device_type, _ = devices.accelerators()
    if device_type == "npu" and mindspeed.is_installed() and "megatron.core" not in sys.modules:
        sys.meta_path.insert(0, _BeforeMegatron(lambda: adapt_megatron_to("npu")))
    else:
        adapt_megatron_to(device_type)


def adapt_worker() -> None:
    """Leave a process alone that never imports Megatron. A worker may also be given its devices only later."""

    def adapt() -> None:
        if not mindspeed.is_loaded():
            adapt_megatron_to(devices.accelerators()[0])

    if "megatron.core" in sys.modules:
        adapt()
    else:
        sys.meta_path.insert(0, _BeforeMegatron(adapt))


class _BeforeMegatron:
    """Waits to see whether the script leaves the device to MindSpeed's adaptor, which comes before Megatron.

    Any later would be too late, since Megatron compiles its functions as it is imported.
    """

    def __init__(self, adapt: Callable[[], None]) -> None:
        self._waiting = [adapt]

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("megatron.") and self._waiting:
            self._waiting.pop()()

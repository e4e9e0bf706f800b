"""Lets Megatron, which is written for CUDA, run on the device at hand. Only the ``mc2`` command calls this."""

import sys

from mc2.core import devices

from . import cpu, mindspeed, npu, torch_adam, torch_norm, without_cuda


def adapt_megatron_to(device_type: str) -> None:
    if device_type == "npu" and mindspeed.is_loaded():
        return
    if device_type != "cuda":
        without_cuda.apply()
    if device_type == "cpu":
        cpu.apply()
    elif device_type == "npu":
        npu.apply()
    torch_norm.apply()
    torch_adam.apply()


def adapt_script() -> None:
    """Prepare this process for a script that has not been imported yet."""
    device_type, _ = devices.accelerators()
    if device_type == "npu" and mindspeed.is_installed() and "megatron.core" not in sys.modules:
        sys.meta_path.insert(0, _BeforeMegatron())
    else:
        adapt_megatron_to(device_type)


class _BeforeMegatron:
    """Waits to see whether the script leaves the NPU to MindSpeed's adaptor, which comes before Megatron.

    Any later would be too late, since Megatron compiles its functions as it is imported.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("megatron."):
            adapt_megatron_to("npu")

"""Lets Megatron, which is written for CUDA, run on the device at hand. Only the ``mc2`` command calls this."""

import importlib

from mc2.core import devices

from . import cpu, mindspeed, torch_norm, without_cuda


def adapt_megatron_to(device_type: str) -> None:
    if device_type == "npu" and mindspeed.is_loaded():
        return
    if device_type != "cuda":
        without_cuda.apply()
    if device_type == "cpu":
        cpu.apply()
    elif device_type == "npu":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
    torch_norm.apply()


def adapt_script() -> None:
    """Prepare this process for a script that has not been imported yet."""
    device_type, _ = devices.accelerators()
    if device_type == "npu" and mindspeed.is_installed():
        # The adaptor loads torch_npu's adaptation itself. This covers a script that does not import it.
        mindspeed.after_megatron_and_adaptor(lambda: adapt_megatron_to("npu"))
    else:
        adapt_megatron_to(device_type)

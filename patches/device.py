"""Lets Megatron, which is written for CUDA, run on the device at hand. Only the ``mc2`` command calls this."""

import importlib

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

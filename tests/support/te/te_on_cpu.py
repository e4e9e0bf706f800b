"""Import this first. NVIDIA's unmodified transformer_engine wheel then runs on the fake NPU.

transformer_engine_torch.py stands in for the wheel's compiled half. There is no FP8, user buffer or CUDA graph.
"""

import importlib
import importlib.util
import os
import runpy
import sys
import types
from multiprocessing import spawn
from pathlib import Path

import torch

_A100 = types.SimpleNamespace(name="double", major=8, minor=0, multi_processor_count=1, total_memory=2**36)


def _play_a_gpu():
    importlib.import_module("torch_npu.contrib.transfer_to_npu")  # "cuda" then means the fake NPU
    torch.cuda.default_generators = torch.npu.default_generators
    torch.cuda.get_device_properties = lambda device=None: _A100
    torch.cuda.get_device_capability = lambda device=None: (_A100.major, _A100.minor)


def _leave_out(name):
    """The module's functions can be imported, and raise when they are called."""
    module = sys.modules[f"transformer_engine.pytorch.{name}"] = types.ModuleType(name)
    module.__getattr__ = importlib.import_module("transformer_engine_torch").__getattr__
    return module


def _import_without_libraries():
    # TE loads no CUDA library while it is being built.
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0", NVTE_MASKED_SOFTMAX_FUSION="0")
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules["transformer_engine"] = importlib.util.module_from_spec(spec)
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    sys.modules["transformer_engine.jax"] = None
    _leave_out("onnx_extensions")  # it needs ONNX
    triton = _leave_out("triton")
    for file in Path(spec.origin).parent.glob("pytorch/triton/[!_]*.py"):
        setattr(triton, file.stem, _leave_out(f"triton.{file.stem}"))
    importlib.import_module("transformer_engine.pytorch")  # the package itself would hide an ImportError
    spec.loader.exec_module(package)


def run_module(name):
    """As ``python -m`` does. A process that it spawns, such as a checkpoint's writer, imports the script again."""
    command_line, start = spawn.get_command_line, "from multiprocessing.spawn import"
    spawn.get_command_line = lambda **options: [
        os.fsdecode(word).replace(start, f"import {__name__}; {start}") for word in command_line(**options)
    ]
    runpy.run_module(name, run_name="__main__")


_play_a_gpu()
_import_without_libraries()

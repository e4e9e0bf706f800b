"""torch_npu.profiler, which records the CPU's work."""

import concurrent.futures
import contextlib
import multiprocessing
import shutil
import tempfile
import types

import torch

ProfilerActivity = types.SimpleNamespace(CPU="cpu", NPU="npu")


class profile(torch.profiler.profile):
    def __init__(self, *, activities):
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU])

    def export_chrome_trace(self, path):
        """The real one hands the work to a pool, which takes none once Python is exiting, and it raises nothing."""
        with tempfile.NamedTemporaryFile(suffix=".json") as raw, contextlib.suppress(RuntimeError):
            super().export_chrome_trace(raw.name)
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pool.submit(shutil.copyfile, raw.name, path)

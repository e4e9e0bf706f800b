"""The two ways to use the fake torch_npu in tests/support/npu/.

``installed()`` lends this process the fused operators and HCCL's refusals, and the tensors stay on the CPU.
A program started with ``PATH`` on its PYTHONPATH finds a whole NPU. MindSpeed also needs ``ENVIRONMENT``.
"""

import contextlib
import functools
import os
import re
import sys
import zipfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from mc2.backends.ascend import limits, moe_operators
from mc2.core import devices
from mc2.core.config import current_settings, turbo_config
from mc2.ops import dispatch
from tests.support.npu.torch_npu import _hccl
from tests.support.npu.torch_npu._ai_cpu import AiCpu
from tests.support.npu.torch_npu._fused import FakeTorchNpu
from tests.support.npu.torch_npu._rules import A2, A3, ASCEND_950, FIRST_910, Refused

__all__ = ["A2", "A3", "ASCEND_950", "ENVIRONMENT", "FIRST_910", "PATH", "AiCpu", "Refused", "installed"]

PATH = Path(__file__).parent / "npu"
ENVIRONMENT = {"ASCEND_HOME_PATH": str(PATH), "ATB_HOME_PATH": str(PATH)}
WHEELS = os.environ.get("MC2_TORCH_NPU_WHEELS")  # .ci/run downloads them. They are never installed
SCHEMA_VERSIONS = ("2.7.1", "2.13.0")


@contextlib.contextmanager
def installed(soc=A2, fault=None, takes_int8=True):
    fake = FakeTorchNpu(soc, fault, takes_int8)
    methods = _hccl.checked_methods(soc, is_hccl=lambda group: True)
    methods["_get_backend"] = fake.get_backend(dist.ProcessGroup._get_backend)
    before = sys.modules.get("torch_npu")
    sys.modules["torch_npu"] = fake
    limits.vendor.cache_clear()
    try:
        with mock.patch.multiple(dist.ProcessGroup, **methods), mock.patch.object(devices, "is_npu", _is_npu):
            yield fake
    finally:
        for of_each_group in (limits.agreements, moe_operators._machines, dispatch._decided_before, _hccl.in_flight):
            of_each_group.clear()
        limits.given_up.clear()
        limits.vendor.cache_clear()
        del sys.modules["torch_npu"]
        if before:
            sys.modules["torch_npu"] = before


@contextlib.contextmanager
def attention(soc=A2):
    """``installed()``, with the NPU's kernels for attention, also behind torch's own function."""
    with (
        installed(soc) as fake,
        turbo_config.override(backend="ascend"),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", fake.scaled_dot_product_attention),
    ):
        yield fake


def _is_npu(device):
    """The tensors stay on the CPU, so a test asks for an NPU's kernels with ``backend="ascend"``."""
    return device.type == "npu" or current_settings().backend == "ascend"


@contextlib.contextmanager
def small_volumes(fake):
    """The MoE operators' limits in kilobytes, on both sides. At their real size, one test would move gigabytes."""
    limits = {name: getattr(moe_operators, name) // 1024 for name in ("_LEAST_BYTES", "_MOST_BYTES")}
    with mock.patch.object(fake, "megabyte", 1024), mock.patch.multiple(moe_operators, **limits):
        yield


@functools.cache
def _schemas(version):
    (wheel,) = Path(WHEELS).glob(f"torch_npu-{version}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        text = archive.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    found = re.findall(r"func: '?((_?npu_\w+)\(.*?\) -> .*?)'? (?:impl_ns|\w+): ", " ".join(text.split()))
    return {name: schema.replace("''", "'") for schema, name in found}


@contextlib.contextmanager
def behind_real_schemas(fake, version):
    """Lead the fake's operators through torch's dispatcher, which binds and type-checks each call."""
    if not WHEELS:
        yield
        return
    namespace = "vendor_" + re.sub(r"\W", "_", version)
    library = torch.library.Library(namespace, "FRAGMENT")
    for name in _schemas(version).keys() & {*dir(fake), *dir(type(fake))}:  # a module lists only its own names
        library.define(_schemas(version)[name])
        library.impl(name, getattr(fake, name), "CPU")
        setattr(fake, name, getattr(getattr(torch.ops, namespace), name))
    try:
        yield
    finally:
        library._destroy()

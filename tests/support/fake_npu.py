"""The two ways to use the torch_npu double in tests/support/npu/.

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
from tests.support.npu.torch_npu import _hccl
from tests.support.npu.torch_npu._ai_cpu import AiCpu
from tests.support.npu.torch_npu._fused import Double
from tests.support.npu.torch_npu._rules import A2, A3, ASCEND_950, FIRST_910, Refused

__all__ = ["A2", "A3", "ASCEND_950", "ENVIRONMENT", "FIRST_910", "PATH", "AiCpu", "Refused", "installed"]

PATH = Path(__file__).parent / "npu"
ENVIRONMENT = {"ASCEND_HOME_PATH": str(PATH), "ATB_HOME_PATH": str(PATH)}
WHEELS = os.environ.get("MC2_TORCH_NPU_WHEELS")  # .ci/run downloads them. They are never installed
SCHEMA_VERSIONS = ("2.7.1", "2.13.0")


@contextlib.contextmanager
def installed(soc=A2, fault=None, takes_int8=True):
    double = Double(soc, fault, takes_int8)
    methods = _hccl.checked_methods(soc, is_hccl=lambda group: True)
    methods["_get_backend"] = double.get_backend(dist.ProcessGroup._get_backend)
    before = sys.modules.get("torch_npu")
    sys.modules["torch_npu"] = double
    try:
        with mock.patch.multiple(dist.ProcessGroup, **methods):
            yield double
    finally:
        limits._terms.clear()
        moe_operators._hosts.clear()
        del sys.modules["torch_npu"]
        if before:
            sys.modules["torch_npu"] = before


@contextlib.contextmanager
def small_volumes(double):
    """The MoE operators' limits in kilobytes, on both sides. At their real size, one test would move gigabytes."""
    limits = {name: getattr(moe_operators, name) // 1024 for name in ("_LEAST_BYTES", "_MOST_BYTES")}
    with mock.patch.object(double, "megabyte", 1024), mock.patch.multiple(moe_operators, **limits):
        yield


def exposed_across_hosts(events):
    """``timeline.exposed`` for Atlas A2 hosts, where HCCL's AlltoAllV returns only when all before it is done."""
    sends = [index for index, event in enumerate(events) if event.startswith("send")]
    ends = [min(events.index(f"wait{number}"), end) for number, end in enumerate([*sends[1:], len(events)])]
    return [number for number, (send, end) in enumerate(zip(sends, ends, strict=True)) if "mm" not in events[send:end]]


@functools.cache
def _schemas(version):
    (wheel,) = Path(WHEELS).glob(f"torch_npu-{version}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        text = archive.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    found = re.findall(r"func: '?((npu_\w+)\(.*?\) -> .*?)'? (?:impl_ns|\w+): ", " ".join(text.split()))
    return {name: schema.replace("''", "'") for schema, name in found}


@contextlib.contextmanager
def behind_real_schemas(double, version):
    """Lead the double's operators through torch's dispatcher, which binds and type-checks each call."""
    if not WHEELS:
        yield
        return
    namespace = "vendor_" + re.sub(r"\W", "_", version)
    library = torch.library.Library(namespace, "FRAGMENT")
    for name in _schemas(version).keys() & dir(double):
        library.define(_schemas(version)[name])
        library.impl(name, getattr(double, name), "CPU")
        setattr(double, name, getattr(getattr(torch.ops, namespace), name))
    try:
        yield
    finally:
        library._destroy()

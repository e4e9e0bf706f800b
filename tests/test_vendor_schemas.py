"""Binds mc2's calls against the real operator schemas, read from torch_npu wheels that are never installed.

``.ci/run`` downloads the wheels, and names their folder in MC2_TORCH_NPU_WHEELS.
"""

import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from tests import npu_double
from tests.pool import on_ranks
from tests.test_ascend import within_limits

FOLDER = os.environ.get("MC2_TORCH_NPU_WHEELS")
SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
OPERATORS = ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base")

pytestmark = pytest.mark.skipif(not FOLDER, reason="set MC2_TORCH_NPU_WHEELS to a folder of torch_npu wheels")


def put_behind_real_schemas(double, version):
    """Route the double's operators through torch's dispatcher, which binds and type-checks each call."""
    (wheel,) = Path(FOLDER).glob(f"torch_npu-{version}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        entries = yaml.safe_load(archive.read(SCHEMAS))["custom"]
    schemas = {entry["func"].partition("(")[0]: entry["func"] for entry in entries}
    namespace = "vendor_" + re.sub(r"\W", "_", version)
    library = torch.library.Library(namespace, "FRAGMENT")
    for name in OPERATORS:
        library.define(schemas[name])
        library.impl(name, getattr(double, name), "CPU")
        setattr(double, name, getattr(getattr(torch.ops, namespace), name))
    return library


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("version", ["2.7.1", "2.13.0"])
def test_every_call_binds(version):
    with npu_double.installed() as double:
        library = put_behind_real_schemas(double, version)
        for kind in ("column", "row"):
            for trains in ("xwb", "xb"):
                within_limits(kind, trains=trains).check()
        assert set(double.calls) == {("gather", False), ("gather", True), ("scatter", None)}

        x = torch.ones(2, 256, dtype=torch.bfloat16)
        with pytest.raises(
            RuntimeError, match="positional"
        ):  # the form in the vendor's manual, which its schema rejects
            double.npu_all_gather_base_mm(x, x.t(), "name", 2, None)
        library._destroy()

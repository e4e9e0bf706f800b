"""Binds mc2's calls against the real operator schemas, read from torch_npu wheels that are never installed.

``.ci/run`` downloads the wheels, and names their folder in MC2_TORCH_NPU_WHEELS.
"""

import itertools

import pytest
import torch

import mc2
from tests.support import fake_npu, models
from tests.support.pool import on_ranks
from tests.support.quantized import QuantizedCase
from tests.support.unsharded import within_limits

pytestmark = pytest.mark.skipif(not fake_npu.WHEELS, reason="set MC2_TORCH_NPU_WHEELS to a folder of torch_npu wheels")


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("version", fake_npu.SCHEMA_VERSIONS)
@pytest.mark.parametrize("int8", [False, True])
def test_every_call_binds(version, int8):
    with fake_npu.installed() as fake, fake_npu.behind_real_schemas(fake, version):
        group, x = models.start(), torch.ones(2, 256, dtype=torch.bfloat16)
        mc2.turbo_config.backend = "ascend"
        if int8:
            for kind in ("column", "row"):
                QuantizedCase(kind, "int8", rows=2, k=256, n=256, dtype=torch.bfloat16).check(tolerance=0.01)
            assert set(fake.calls) == {
                ("int8 gather", True),
                ("int8 scatter", None),
                ("gather", True),
                ("scatter", None),
            }
        else:
            for kind, trains in itertools.product(("column", "row"), ("xwb", "xb")):
                within_limits(kind, trains=trains, group=group).check()
            with torch.no_grad():
                assert mc2.matmul_all_reduce(x, x.t(), group).eq(512).all()
            assert set(fake.calls) == {("gather", False), ("gather", True), ("scatter", None), ("all-reduce", None)}

        # The form in the vendor's manual, which its schema rejects.
        with pytest.raises(RuntimeError, match="positional"):
            fake.npu_all_gather_base_mm(x, x.t(), "name", 2, None)

"""The fake must refuse what an NPU refuses, or the tests that stand on it show nothing."""

import pytest
import torch
import torch.distributed as dist

from mc2.core import collectives
from tests.support import fake_npu
from tests.support.pool import on_ranks


@on_ranks(2, cpu_only=True)
def test_hccl_takes_fewer_dtypes_and_layouts_than_gloo():
    doubles, octets, strided = torch.ones(2).double(), torch.ones(2).byte(), torch.ones(2, 2).t()
    with fake_npu.installed():
        for rule, collective in (
            ("float64", lambda: dist.all_reduce(doubles)),
            ("uint8", lambda: collectives.reduce_scatter(octets[:1].clone(), octets, None)),
            ("contiguous", lambda: dist.all_to_all_single(torch.empty(2, 2), strided)),
            ("contiguous", lambda: dist.broadcast(strided, 0)),
            ("bitwise", lambda: dist.all_reduce(octets, dist.ReduceOp.BOR)),
        ):
            with pytest.raises(fake_npu.Refused, match=rule):
                collective()
        dist.all_to_all_single(torch.empty_like(doubles), doubles)
        dist.all_reduce(octets)
    with fake_npu.installed(fake_npu.ASCEND_950):
        dist.all_reduce(doubles)
    assert doubles.tolist() == octets.tolist() == [2, 2]

"""The fake must refuse what an NPU refuses, or the tests that stand on it show nothing."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mc2.core import collectives
from tests.support import fake_npu
from tests.support.npu.torch_npu._rules import place
from tests.support.npu.torch_npu._statistics import histc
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


@on_ranks(2, cpu_only=True)
def test_an_operator_runs_only_beside_collectives_of_other_communicators_and_never_in_aiv_mode():
    x, other = torch.ones(2, 256, dtype=torch.bfloat16), dist.new_group()
    with fake_npu.installed() as fake:
        hcom = fake.communicator(dist.group.WORLD).get_hccl_comm_name(dist.get_rank())

        def operator_beside(group):
            work = dist.all_reduce(torch.ones(2), group=group, async_op=True)
            try:
                fake.npu_all_gather_base_mm(x, x.t(), hcom, 2)
            finally:
                work.wait()

        with pytest.raises(fake_npu.Refused, match="in flight on the operator's communicator"):
            operator_beside(dist.group.WORLD)
        with mock.patch.dict(os.environ, HCCL_OP_EXPANSION_MODE="AIV"), pytest.raises(fake_npu.Refused, match="AIV"):
            operator_beside(other)
        operator_beside(other)
        work = dist.all_reduce(torch.ones(2), group=other, async_op=True)
        with mock.patch.dict(os.environ, HCCL_OP_EXPANSION_MODE="AIV"), pytest.raises(fake_npu.Refused, match="AIV"):
            dist.all_reduce(torch.ones(2))  # nor does a collective
        work.wait()
    assert fake.transfers_beside == [1]


def test_histc_counts_integers_on_the_npu_alone_and_refuses_bfloat16():
    experts = torch.tensor([0, 3, 3, 1, 9], dtype=torch.int32)
    counts = histc(experts, 4, 0, 4)
    assert (counts.tolist(), counts.dtype) == ([1, 1, 0, 2], torch.int32)
    for bad in ((experts.bfloat16(), 4, 0, 4), (experts, 0, 0, 4), (experts, 4, 4, 0)):
        with pytest.raises(fake_npu.Refused, match="histc"):
            histc(*bad)
    with pytest.raises(RuntimeError, match="not implemented"):
        histc(place(experts, on_cpu=True), 4, 0, 4)

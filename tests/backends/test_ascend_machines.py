"""The operators need an HCCS full mesh on an Atlas A2, which ends at the machine."""

from unittest import mock

import torch.distributed as dist

import mc2
from tests.support import fake_npu
from tests.support.pool import on_ranks
from tests.support.unsharded import paths, within_limits


@on_ranks(4, cpu_only=True)
def test_a_group_that_spans_machines_falls_back_and_leaves_the_communicator_to_one_that_does_not():
    machine = dist.get_rank() // 2
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]

    def paths_on(group):
        mc2.report(reset=True)
        within_limits("row", group=group).check()
        return paths()

    with mock.patch("socket.gethostname", return_value=f"node{machine}"):
        with fake_npu.installed(fake_npu.A2) as fake:
            fake.ranks_per_machine = 2
            assert paths_on(None) == {"pipelined"}
            assert "within one machine only, and the group spans 2" in str(mc2.report())
            assert paths_on(groups[machine]) == {"ascend"}
        with fake_npu.installed(fake_npu.A3):
            assert paths_on(None) == {"ascend"}
    dist.destroy_process_group(groups[machine])

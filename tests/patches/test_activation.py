"""mc2.activate(), in a worker that someone else has started."""

import importlib.util
import json
import os
import sys
from unittest import mock

import pytest

import mc2
from mc2.core import state
from mc2.core.log import logger
from tests.support.commands import ROOT, run, succeeded
from tests.support.pool import on_ranks

# As verl does: a hook for the job, and each actor's rank in a runtime_env of its own.
RAY_JOB = """
import json, socket, sys, ray

@ray.remote(num_cpus=0)
class Worker:
    def train(self, script):
        import runpy, sys
        waited = "mc2" in sys.modules and "megatron.core" not in sys.modules
        import mc2
        mc2.activate()
        sys.argv = [script, "--steps", "1"]
        runpy.run_path(script, run_name="__main__")
        return waited, mc2.report().fused_calls, sorted({e.path for e in mc2.report() if "matmul" in e.operation})

flags = {"MC2_FLAGS": "--use-mc2 --mc2-backend pipelined --mc2-schedule direct --mc2-chunks 3"}
ray.init(
    address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=0, object_store_memory=80 << 20,
    runtime_env={"worker_process_setup_hook": "mc2.activate", "env_vars": flags},
)
with socket.create_server(("127.0.0.1", 0)) as probe:
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
ranks = [{**job, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(2)]
workers = [Worker.options(runtime_env={"env_vars": rank}).remote() for rank in ranks]
results = ray.get([worker.train.remote(sys.argv[1]) for worker in workers], timeout=100)
ray.shutdown()
print(json.dumps(results))
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_ray_actors_are_fused_by_the_setup_hook(tmp_path):
    # Without this file Ray asks the clouds' metadata servers where it runs, even with its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    on_loopback = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = run([sys.executable, "-c", RAY_JOB, ROOT / "examples" / "train_core_gpt.py"], **on_loopback, **on_cpu)
    # Nine linears, forward and backward.
    assert json.loads(succeeded(result).stdout.splitlines()[-1]) == [[True, 18, ["pipelined (direct x3)"]]] * 2


@on_ranks(1, cpu_only=True)
def test_a_worker_that_has_imported_megatron_is_enabled_at_once_and_only_if_asked():
    from megatron.core.tensor_parallel import RowParallelLinear

    with mock.patch.dict(os.environ), mock.patch("wrapt.register_post_import_hook", call_if_imported):
        os.environ.pop("MC2_FLAGS", None)
        with mock.patch.object(logger, "handle") as handle:
            mc2.activate()
        assert "no MC2_FLAGS" in handle.call_args.args[0].getMessage()
        for flags, error in (("--use-mc2 --mc2-chunk 2", "Did you mean --mc2-chunks"), ("--use-mc2 --lr 1", "--lr")):
            os.environ["MC2_FLAGS"] = flags
            with pytest.raises(ValueError, match=f"in MC2_FLAGS.*{error}"):
                mc2.activate()
        assert not state.enabled
        os.environ["MC2_FLAGS"] = "--use-mc2 --mc2-chunks '5'"
        mc2.activate()
        first = RowParallelLinear.forward
        mc2.activate()
    assert state.enabled and RowParallelLinear.forward is first
    assert mc2.turbo_config.chunks == 5


def call_if_imported(hook, name):
    """A hook that waits would outlive the test."""
    if name in sys.modules:
        hook(sys.modules[name])

"""A hang names its place."""

import contextlib
import ctypes
import os
import re
import signal
import sys
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import mc2
from mc2.core import flight_recorder, places, witness
from mc2.core.log import logger
from mc2.layers.model_layers import named_modules
from tests.support import fake_npu, models, moe
from tests.support.pool import Pool, on_ranks
from tests.support.unsharded import Case

HAS_FLIGHT_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
PLACE = r"transfer (\d+), \d+ s ago: ([\w. ]+), (forward|backward), (\w+) ([\dx]+) .* ranks \((.*)\), path (.*)"


def place():
    """Its number, layer, pass, operation, shape, ranks and path."""
    return re.fullmatch(PLACE, witness.last_place(places._memory)).groups()


class PlacesOfTransfers(TorchDispatchMode):
    """At each collective of these modules: the module and pass that hooks see, and the place that a hang would give."""

    def __init__(self, modules):
        super().__init__()
        self.found, self._inside = [], None
        for name, module in modules:
            module.register_forward_pre_hook(self._now((name, "forward")))
            module.register_forward_hook(self._now(None))
            # Hooks on tensors, since a hook on the module's backward would have mc2 refuse an MoE's experts.
            module.register_forward_hook(lambda _, x, out, name=name: self._watch_backward(name, x[0], out[0]))

    def _now(self, inside):
        return lambda *_: setattr(self, "_inside", inside)

    def _watch_backward(self, name, x, out):
        out.register_hook(self._now((name, "backward")))
        x.register_hook(self._now(None))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name().startswith("c10d::") and self._inside:
            self.found.append((self._inside, place()))
        return func(*args, **kwargs or {})

    def check(self, expected_layers):
        assert {inside for inside, _ in self.found} == {
            (name, direction) for name in expected_layers for direction in ("forward", "backward")
        }
        assert [found[1:3] for _, found in self.found] == [inside for inside, _ in self.found]
        return {found[-1].split()[0] for _, found in self.found}


@pytest.mark.megatron
@on_ranks(4, cpu_only=True)
@pytest.mark.parametrize("path", ["pipelined", "reference", "megatron"])
def test_every_transfer_of_a_later_stage_is_known_by_its_layer_and_pass(path):
    from megatron.core import parallel_state

    group = models.start(tp=2, pp=2)
    if path != "reference":
        mc2.enable()
    model = models.build(num_layers=4)
    mc2.enable(backend="reference" if path == "reference" else "auto")  # which also names a model that is built
    linears = [(name, module) for name, module, _ in named_modules(model) if re.search(r"\.linear_\w+$", name)]
    refusal = mock.patch("mc2.layers.hosts.megatron_rules.operand_refusal", return_value="planted")
    before = places._count
    with refusal if path == "megatron" else contextlib.nullcontext(), PlacesOfTransfers(linears) as seen:
        models.Trainer(model).step(0)
    first = 2 * parallel_state.get_pipeline_model_parallel_rank()
    slots = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
    assert seen.check([f"decoder.layers.{i}.{slot}" for i in (first, first + 1) for slot in slots]) == {path}
    number, *described = seen.found[0][1]
    ranks = " ".join(map(str, dist.get_process_group_ranks(group)))
    assert described[2:5] == ["all_gather_matmul", "32x32x48", ranks]
    assert int(number) == before + (2 if first == 0 else 1)  # the embedding comes first
    if path != "megatron":
        assert places._count - before == sum(entry.calls for entry in mc2.report())


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("path", ["pipelined", "reference", "megatron"])
def test_an_moe_is_at_its_place_when_a_transfer_starts(path):
    models.start(tp=1, ep=2)
    mc2.enable(backend="reference" if path == "reference" else "auto", chunks=2, moe=path != "megatron")
    layer = moe.build(num_layers=2).decoder.layers[1].mlp
    with PlacesOfTransfers([("decoder.layers.1.mlp", layer)]) as seen:
        moe.results(layer, moe.tokens(layer))
    assert seen.check(["decoder.layers.1.mlp"]) == {path}
    numbers = [int(found[0]) for _, found in seen.found]
    assert path == "megatron" or numbers == list(range(numbers[0], numbers[0] + len(numbers)))


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_adapters_and_a_recomputation_keep_their_layers_name(sequence_parallel):
    models.start()
    mc2.enable(precision="fp8" if sequence_parallel else "full")  # whose scales make transfers of their own
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    model = mc2.lora.inject(models.build(sequence_parallel=sequence_parallel, **recompute))
    with mock.patch.object(places, "enter", wraps=places.enter) as enter:
        models.gradients(model, models.tokens())
    linears = {name for name, _, _ in named_modules(model) if re.search(r"\.linear_\w+$", name)}
    assert {call.args[0] for call in enter.call_args_list} == {*linears, "word_embeddings", "output_layer"}


@on_ranks(2, cpu_only=True)
def test_an_operator_that_fails_names_its_place_also_by_the_shortcut():
    mc2.turbo_config.backend = "ascend"
    case, before = Case("column", k=256, dtype=torch.bfloat16), places._count
    with fake_npu.installed() as fake, mock.patch.object(logger, "error") as log:
        for _ in range(2):  # the second call goes straight to the operator
            failing = mock.patch.object(fake, "npu_all_gather_base_mm", side_effect=dist.DistBackendError("HCCL"))
            with failing, pytest.raises(dist.DistBackendError):
                case.forward()
            case.forward()
    assert [call.args[1] for call in log.call_args_list] == [
        f"rank {dist.get_rank()} failed in a transfer. It last entered transfer {before + number}, 0 s ago: an unnamed "
        "layer, forward, all_gather_matmul 24x256x6 bfloat16 on 2 ranks (0 1), path ascend."
        for number in (1, 3)
    ]


@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("cause", ["check", "tune", "vote"])
def test_ranks_that_meet_before_a_call_are_already_at_its_place(cause, tmp_path):
    mc2.turbo_config.update(
        **{"check": {"check": 1}, "tune": {"tune": tmp_path / "t"}}.get(cause, {"backend": "ascend"})
    )
    case, before = Case("row", k=256, dtype=torch.bfloat16), places._count
    stalled = mock.patch("mc2.core.collectives.share", side_effect=TimeoutError)
    with fake_npu.installed(), stalled, pytest.raises(TimeoutError):
        case.forward()
    number, _, *described = place()
    assert described == ["forward", "matmul_reduce_scatter", "24x256x6", "0 1", "not yet chosen"]
    assert (int(number), places._count) == (before + 1, before)


@on_ranks(2, cpu_only=True)
def test_the_device_is_found_behind_its_host():
    """With the fields of torch_npu's TraceUtils.h."""
    Case("column").forward()
    issued = time.time_ns()
    Case("row").forward()
    common = '"process_group": ["7", "TP"], "is_p2p": false, "p2p_seq_id": 0, "profiling_name": "hccl:all_gather"'
    entries = [
        f'{{{common}, "collective_seq_id": {i}, "time_created_ns": {ns}, "state": "{state}", "retired": false}}'
        for i, ns, state in ((4, 0, "completed"), (5, issued, "scheduled"), (6, time.time_ns(), "scheduled"))
    ]
    vendor = mock.Mock()
    vendor._C._distributed_c10d._dump_hccl_trace_json.return_value = f'{{"entries": [{",".join(entries)}]}}'.encode()
    with mock.patch.dict(sys.modules, torch_npu=vendor), mock.patch.object(logger, "error") as log:
        places.failed(RuntimeError())
        vendor._C._distributed_c10d._dump_hccl_trace_json.side_effect = RuntimeError("the device is lost")
        assert flight_recorder.oldest_unfinished() is None
    host, device = (call.args[0] % call.args[1:] for call in log.call_args_list)
    assert "matmul_reduce_scatter" in host
    assert "hccl:all_gather number 5 of group 7 (TP)" in device
    assert re.search(rf"in or after transfer {places._count - 1}, .* all_gather_matmul ", device)


def log_to(folder):
    os.dup2(os.open(folder / str(dist.get_rank()), os.O_WRONLY | os.O_APPEND), 2)


def stall(folder, has_own_handler):
    log_to(folder)
    if has_own_handler:
        signal.signal(witness.SIGNAL, lambda *_: os.write(2, b"the script's handler\n"))
    column, row = Case("column"), Case("row")
    column.forward()
    if os.fork() == 0:  # as a data loader does. It outlives the rank
        time.sleep(120)
        os._exit(0)
    if dist.get_rank() == 1:
        os.write(2, b"stalled\n")
        time.sleep(60) if has_own_handler else hold_the_gil()
    row.forward()


def hold_the_gil():
    """In native code, which no signal ends."""
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(lock)


@contextlib.contextmanager
def stalled_ranks(folder, has_own_handler=False):
    for rank in "01":
        (folder / rank).touch()
    with contextlib.closing(Pool(2, cpu_only=True)) as pool:
        for pipe in pool.pipes:
            pipe.send((__name__, "stall", {"folder": folder, "has_own_handler": has_own_handler}))
        logged(folder / "1", "stalled")
        ranks = [psutil.Process(process.pid) for process in pool.processes]
        (loader,) = (child for child in ranks[1].children() if witness.__file__ not in child.cmdline())
        try:
            yield *ranks, loader
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                loader.kill()


def logged(file, pattern, meanwhile=lambda: None):
    deadline = time.monotonic() + 60
    while not re.search(pattern, text := file.read_text()):
        assert time.monotonic() < deadline, text
        meanwhile()
        time.sleep(0.3)
    return text


def test_stuck_ranks_answer_a_signal_and_name_their_place_when_they_are_killed(tmp_path):
    with stalled_ranks(tmp_path) as (waiting, odd, loader):
        odd.send_signal(witness.SIGNAL)
        text = logged(tmp_path / "1", r"\[rank1\]: .* in hold_the_gil")
        assert re.search(r"mc2: rank 1 was asked\. It last entered transfer 1, .* all_gather_matmul 24x8x6 ", text)
        logged(
            tmp_path / "0",
            r"asked.* transfer 2, .* matmul_reduce_scatter ",
            lambda: waiting.send_signal(witness.SIGNAL),
        )
        if HAS_FLIGHT_RECORDER:
            logged(tmp_path / "0", r"rank 0 has not finished gloo:all_to_all .* in or after transfer 2, ")
        odd.kill()  # like a watchdog's abort, it runs no Python
        logged(tmp_path / "1", r"mc2: rank 1 was stopped\. It last entered transfer 1, ")
        loader.kill()  # it holds gloo's sockets open
        logged(tmp_path / "0", r"mc2: rank 0 failed in a transfer\. It last entered transfer 2, ")


def test_a_script_keeps_its_own_handler_and_the_witness_takes_the_signal(tmp_path):
    with stalled_ranks(tmp_path, has_own_handler=True) as (_, odd, _):
        odd.send_signal(witness.SIGNAL)
        assert "mc2" not in logged(tmp_path / "1", "the script's handler")
        (beside,) = (child for child in odd.children() if witness.__file__ in child.cmdline())
        logged(tmp_path / "1", "rank 1 was asked", lambda: beside.send_signal(witness.SIGNAL))
        beside.terminate()
        logged(tmp_path / "1", r"rank 1 was told to stop\. It last entered transfer 1, ")


def end(folder, how):
    log_to(folder)
    with mock.patch.object(sys, "executable", str(folder / "none") if how == "without a witness" else sys.executable):
        Case("column").forward()
    if how == "by an error":
        sys.last_value = RuntimeError()  # as Python sets it for an uncaught one
    return [child.pid for child in psutil.Process().children()]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("well", ""),
        ("by an error", r"mc2: rank 0 ended with an error\. It last entered transfer 1, .*\n"),
        ("without a witness", r"mc2: rank 0 cannot name its place on a signal, .*\n"),
    ],
)
def test_a_rank_that_exits_leaves_no_process_and_speaks_only_after_an_error(tmp_path, how, said):
    for rank in "01":
        (tmp_path / rank).touch()
    with contextlib.closing(Pool(2, cpu_only=True)) as pool:
        witnesses = pool.run(end, folder=tmp_path, how=how)[0]
        for pipe in pool.pipes:
            pipe.close()
        pool.processes[0].join(60)
    assert len(witnesses) == (how != "without a witness")
    assert not any(map(psutil.pid_exists, witnesses))
    assert re.fullmatch(said, (tmp_path / "0").read_text())

"""torch.npu. Work is done when its call returns, so streams do nothing. Random numbers are the CPU's.

Events play a device that runs behind its host, and has a clock of its own.
"""

import collections
import contextlib
import os
import time
import types

import torch

from .._rules import A2, require


def _returns(value):
    return lambda *args, **kwargs: value


BEHIND = 50  # events
stalls = []
"""Each time that the host stopped: to "wait" for the device, or to "drain" its queue of tasks, as torch_npu's does."""
_recorded = _finished = 0
_busy_seconds = 0.0


def keep_busy(seconds):
    """Work that costs the device this time, and the host none."""
    global _busy_seconds
    _busy_seconds += seconds


def _wait_for(number):
    global _finished
    _finished = max(_finished, number)
    stalls.append("wait")


def synchronize(*device_or_stream):
    _wait_for(_recorded)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._is_timed, self._number = enable_timing, 0

    def record(self, stream=None):
        global _recorded
        self._number = _recorded = _recorded + 1
        self._seconds = time.perf_counter() + _busy_seconds

    def query(self):
        return not self._number or self._number <= max(_finished, _recorded - BEHIND)

    def synchronize(self):
        _wait_for(self._number)

    def elapsed_time(self, end):
        require(self._number and end._number, "Both events must be recorded before calculating elapsed time.")
        require(self._is_timed and end._is_timed, "an event has a time only with enable_timing")
        stalls.append("drain")
        if not (self.query() and end.query()):
            _wait_for(max(self._number, end._number))
        return (end._seconds - self._seconds) * 1e3

    wait = _returns(None)


class Stream:
    __init__ = wait_stream = wait_event = _returns(None)
    query, record_event, synchronize = _returns(True), _returns(Event()), synchronize


_NAME, _COUNT, _MEMORY = "Ascend910B3", 8, 2**36
_current = 0

default_generators = (torch.default_generator,) * _COUNT
mstx = types.SimpleNamespace(range_start=_returns(0), range_end=_returns(None), mark=_returns(None))
is_available, is_initialized, is_bf16_supported = _returns(True), _returns(True), _returns(True)
_is_in_bad_fork, is_current_stream_capturing = _returns(False), _returns(False)
device_count, get_device_name = _returns(_COUNT), _returns(_NAME)
get_soc_version = _returns(int(os.environ.get("FAKE_NPU_SOC", A2)))
get_device_capability = _returns(None)
get_device_properties = _returns(types.SimpleNamespace(name=_NAME, major=None, minor=None, total_memory=_MEMORY))
get_amp_supported_dtype = _returns([torch.float16, torch.bfloat16])
current_stream, default_stream = _returns(Stream()), _returns(Stream())
stream, device = _returns(contextlib.nullcontext()), _returns(contextlib.nullcontext())
memory_stats, mem_get_info = _returns(collections.defaultdict(int)), _returns((_MEMORY, _MEMORY))
for _name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
    globals()[_name] = _returns(0)
for _name in ("init", "empty_cache", "set_compile_mode", "set_option", "reset_peak_memory_stats"):
    globals()[_name] = _returns(None)
FloatTensor, LongTensor, IntTensor = torch.FloatTensor, torch.LongTensor, torch.IntTensor
HalfTensor, BFloat16Tensor, DoubleTensor = torch.HalfTensor, torch.BFloat16Tensor, torch.DoubleTensor


def set_device(device):
    global _current
    _current = device if isinstance(device, int) else torch.device(device).index


def current_device():
    return _current


def _lazy_call(callback, **kwargs):
    callback()


def manual_seed(seed):
    torch.default_generator.manual_seed(seed)


def manual_seed_all(seed):
    torch.default_generator.manual_seed(seed)


def get_rng_state(*args, **kwargs):
    return torch.default_generator.get_state()


def set_rng_state(state, *args, **kwargs):
    torch.default_generator.set_state(state)

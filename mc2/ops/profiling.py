"""``mc2.profile()`` and ``--mc2-profile``: a trace from every rank, and a table from each pipeline stage."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mc2.core import ranges, state, training_steps
from mc2.core.config import trace_file
from mc2.core.errors import Mc2RuntimeError
from mc2.core.files import replacing, user_path
from mc2.core.log import global_rank, leads_its_stage, logger
from mc2.ops import profile_table
from mc2.ops.timeline import Timeline

_MOST_TRACED_STEPS = 20  # a trace stays in memory until it is written
_NO_TRACE = (
    "torch_npu writes none in a daemon process, from an atexit hook, or into a path with = + : @ or a comma. "
    "Its own log says which it was."
)


@contextmanager
def profile(directory: str | os.PathLike[str] = "mc2-profile") -> Iterator[Any]:
    """Profile a block, and yield the profiler: torch's, or torch_npu's on an NPU.

    Each rank writes the Chrome trace ``directory/rank<N>.json``. The first rank of each pipeline stage prints where the
    time went: in the block's training steps or, if it has none, in the whole block.
    """
    running = Profile(directory)
    try:
        yield running.profiler
    except BaseException:
        running.abandon(*sys.exc_info())
        raise
    running.end()


class Profile:
    """It begins at once. With a number of ``steps``, it covers only training steps, and ends after that many."""

    def __init__(self, directory: str | os.PathLike[str], steps: int | None = None) -> None:
        if ranges.observer is not None:
            raise Mc2RuntimeError("a profile is already running. End it first, or drop --mc2-profile.")
        user_path(directory).mkdir(parents=True, exist_ok=True)
        self._directory, self._steps_wanted, self._steps = directory, steps, 0
        self._rank, self._prints = global_rank(), leads_its_stage()
        self._tracing, self._observing = ExitStack(), ExitStack()
        self.profiler = self._tracing.enter_context(_traced(directory))
        ranges.observer = self._timeline = Timeline()
        self._observing.callback(setattr, ranges, "observer", None)
        self._observing.enter_context(_listening(training_steps.Listener(self._after_step, self._timeline.begin_step)))

    def end(self) -> None:
        if ranges.observer is not self._timeline:
            return
        self._observing.close()
        # After an error the device may be stuck, and the times would never come.
        sheet = self._timeline.finish() if self._prints and not self._has_crashed() else None
        self._tracing.close()
        if sheet is None:
            return
        if sheet.steps or self._steps_wanted is None:
            steps = f"{sheet.steps} training step{'s' * (sheet.steps > 1)}" if sheet.steps else "a block"
            covered = f"{steps} of {sheet.ms / max(sheet.steps, 1):.3f} ms{' each' * (sheet.steps > 1)}"
            heading = f"mc2 profile of rank {self._rank}, over {covered}; the traces are in {self._directory}"
            # In one write, so that the stages' tables do not mix.
            print(f"{heading}\n{profile_table.text(sheet)}\n", end="", flush=True)
        else:
            logger.warning("the profile has no table: it starts after the first training step, and no other ran.")

    def abandon(self, *error: Any) -> None:
        self._observing.close()
        self._tracing.__exit__(*error)

    def _has_crashed(self) -> bool:
        return self._steps_wanted is not None and self._steps < self._steps_wanted and hasattr(sys, "last_value")

    def _after_step(self) -> None:
        self._steps += self._timeline.end_step()
        self._prints = leads_its_stage()  # Megatron may have made its groups inside the block
        if self._steps == self._steps_wanted:
            self.end()
        elif self._steps == _MOST_TRACED_STEPS and self._steps_wanted is not None:
            self._tracing.close()


@contextmanager
def _listening(listener: training_steps.Listener) -> Iterator[None]:
    was_applied = training_steps.FEATURE.is_applied
    training_steps.listen(listener)
    try:
        yield
    finally:
        training_steps.stop_listening(listener)
        if not (was_applied or state.enabled):
            training_steps.FEATURE.undo()


@contextmanager
def _traced(directory: str | os.PathLike[str]) -> Iterator[Any]:
    rank, file = global_rank(), trace_file(user_path(directory))
    with _profiler() as profiler, torch.profiler.record_function("mc2.profile"):
        yield profiler
    try:
        with replacing(file) as draft:
            profiler.export_chrome_trace(str(draft))
    except OSError as error:
        logger.warning("rank %d wrote no trace (%s). %s", rank, error, _NO_TRACE)  # not worth a training job


def _profiler() -> Any:
    profiler = getattr(sys.modules.get("torch_npu"), "profiler", None)
    if profiler is None:
        return torch.profiler.profile()
    return profiler.profile(activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU])

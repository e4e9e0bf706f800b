"""``--mc2-compare``: chooses each step's arm, with mc2 or without, and logs which was faster.

The arm changes only between steps, and follows from figures that all ranks share. So every rank has the same one.
"""

import atexit
import itertools
import random
from collections.abc import Generator
from typing import Any

from tabulate import tabulate

from mc2.core import training_steps
from mc2.core.config import current_settings, set_overlap
from mc2.core.errors import Mc2ValueError
from mc2.core.log import global_rank, logger, warn_once
from mc2.ops.reporting import has_seen_a_call

from . import verdict
from .step_meter import Step, meter, share

WITH, WITHOUT = True, False
_WARM_UP = 2  # steps of each arm
_PATIENCE = 50  # steps that could not be timed, before the user is told

Arms = Generator[bool, Step, None]
"""Yields the next step's arm, and is sent what that step measured."""


class _Comparison:
    """It starts at the end of a step that ran with mc2. So an A2's operators go to the group that they always do."""

    def __init__(self, wanted: int) -> None:
        self.wanted, self.is_running, self.keeps_mc2 = wanted, True, True
        self._pairs: list[verdict.Pair] = []
        self._verdict: str | None = None  # once all ranks have it
        self._rank, self._steps, self._is_timing = global_rank(), 0, False
        self._arms = self._choose_arms()
        self._listener = training_steps.Listener(self._step_ended, lambda: meter.step_began(self._is_timing))
        meter.start()
        set_overlap(next(self._arms))
        training_steps.listen(self._listener)

    def _choose_arms(self) -> Arms:
        yield from self._wait_for_a_quiet_step()
        for _ in range(_WARM_UP):
            yield WITHOUT
        # In a random order, no rhythm of the job favours an arm. Every rank and every run has the same one.
        firsts = list(itertools.islice(itertools.cycle((WITH, WITHOUT)), self.wanted))
        random.Random(0).shuffle(firsts)
        self._is_timing = True
        while len(self._pairs) < self.wanted:
            first, steps = firsts[len(self._pairs)], {}
            for arm in (first, not first):
                steps[arm] = step = yield arm
                if step.is_disturbed or step.is_skipped:
                    yield from self._wait_for_a_quiet_step()
                    break
            else:
                self._pairs.append((steps[WITH], steps[WITHOUT]))

    def _wait_for_a_quiet_step(self) -> Arms:
        """With mc2, which is what a check, tuning or a profile is about."""
        while (step := (yield WITH)).is_disturbed or step.is_skipped:
            if self._steps - 2 * len(self._pairs) > _PATIENCE:
                warn_once(
                    "--mc2-compare is still waiting. It times no step that is checked, tuned, profiled or skipped. "
                    "If the lengths vary, drop --mc2-check, which checks each new one."
                )

    def _step_ended(self) -> None:
        step = meter.step_ended()
        self._steps += 1
        if self._steps == 1 and len(wishes := set(share(self.wanted))) > 1:
            self.stop()
            raise Mc2ValueError(f"the ranks have --mc2-compare {sorted(wishes)}. Give all of them the same number.")
        try:
            set_overlap(self._arms.send(step))
        except StopIteration:
            self._verdict = share(verdict.judge(self._pairs)["verdict"])[0]  # machines may round differently
            self.keeps_mc2 = self._verdict != verdict.SLOWER
            self.stop()

    def stop(self) -> None:
        """It does not communicate, since other ranks may have exited."""
        if self.is_running:
            self.is_running = False
            training_steps.stop_listening(self._listener)
            meter.stop()
            set_overlap(self.keeps_mc2)
            if self._rank == 0:
                logger.info("%s", _describe(self.result(), self.wanted))

    def result(self) -> dict[str, Any]:
        result = verdict.judge(self._pairs)
        result["verdict"] = self._verdict or result["verdict"]
        return result | {"finished": len(self._pairs) == self.wanted, "keeps_mc2": self.keeps_mc2}


def _describe(result: dict[str, Any], wanted: int) -> str:
    pairs = result["pairs"]
    if not pairs:
        return (
            f"--mc2-compare timed nothing. It needs {2 * (wanted + _WARM_UP)} training steps, "
            "besides any that are checked, tuned, profiled or skipped."
        )
    count = f"{pairs}" if result["finished"] else f"only {pairs} of {wanted}"
    rows = [
        (name, result[arm]["step_ms"], (peak := result[arm]["peak_bytes"]) and peak / 1e6)
        for name, arm in zip(("with mc2", "without"), verdict.ARMS, strict=True)
    ]
    table = tabulate(rows, ("", "ms a step", "peak MB"), floatfmt=("", ".1f", ".0f"), missingval="-")
    speed = f"with mc2 the job runs at {result['speedup']:.3f} times its speed without"
    if result["verdict"] is None:
        conclusion = f"No verdict, since the steps are too few: so far, {speed}."
    else:
        interval = "{:.0%} interval: {:.3f} to {:.3f}".format(result["confidence"], *result["interval"])
        conclusion = f"Verdict: {result['verdict']}. {speed[0].upper()}{speed[1:]} ({interval})."
    if result["finished"]:
        conclusion += " It keeps mc2." if result["keeps_mc2"] else " It goes on without mc2's overlap."
    return f"--mc2-compare timed {count} steps with mc2, and as many without.\n{table}\n{conclusion}"


class _Watch:
    """Looks at the setting after each step, since it can be assigned at any time."""

    def __init__(self) -> None:
        self.latest: _Comparison | None = None
        self._listener = training_steps.Listener(self._after_step)

    def begin(self) -> None:
        self._asked: int | None = None
        training_steps.listen(self._listener)
        atexit.register(self.end)

    def end(self) -> None:
        training_steps.stop_listening(self._listener)
        atexit.unregister(self.end)
        if self.latest is not None:
            self.latest.stop()
        if self._asked is None and (wanted := current_settings().compare) and has_seen_a_call() and global_rank() == 0:
            logger.info("%s", _describe({"pairs": 0}, wanted))

    def _after_step(self) -> None:
        if (wanted := current_settings().compare) == self._asked:
            return
        self._asked = wanted
        if self.latest is not None:
            self.latest.stop()
        if wanted is not None:
            self.latest = _Comparison(wanted)


watch = _Watch()


def comparison() -> dict[str, Any] | None:
    """What the latest ``--mc2-compare`` has found so far, as plain data, or None if none has started.

    It does not communicate, and every rank has the same result.
    """
    return None if watch.latest is None else watch.latest.result()

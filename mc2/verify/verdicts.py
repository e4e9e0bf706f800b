"""Runs one of ``mc2 verify``'s checks, and judges both its numbers and the path that it took."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mc2
from mc2.bench import paths
from mc2.bench.cases import fused
from mc2.core import collectives
from mc2.core.call import EXPERTS, MATMUL
from mc2.verify.checks import LOSS, Check, Setup

# The largest relative difference, in a row of a layer's result or in one parameter's gradient, that rounding explains.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
OK, FELL_BACK, FAILED = "ok", "fell back", "FAILED"
_PIECES = 3  # which cuts a power of two unevenly


class Verdict(NamedTuple):
    result: str
    why: str  # empty if the result is OK
    path: str
    difference: float
    losses: list[float]


def judge(check: Check, setup: Setup, in_pieces: bool) -> Verdict:
    """The worst rank's verdict, on every rank. The check runs as a job would, or else pipelined ``in_pieces``."""
    settings: dict[str, Any] = {}
    if in_pieces:
        schedule = check.schedule if mc2.turbo_config.schedule in ("auto", "serial") else mc2.turbo_config.schedule
        settings = {"backend": "pipelined", "schedule": schedule, "chunks": _PIECES, "tune": None}
    entries: list[Any] = []
    differences, losses = [], []
    for step, trial in enumerate(check.trials(setup), start=1):
        with mc2.turbo_config.override(backend="reference"):  # an adapter reaches mc2 even when it is disabled
            expected = trial.stock()
        mc2.report(reset=True)
        with fused(precision=check.precision, **settings):
            found = trial.fused()
        entries += mc2.report()
        when = ""
        if (loss := found.get(LOSS)) is not None:
            losses.append(float(loss))
            when = f" at step {step}"
        differences += [(_difference(found[name], stock), name + when) for name, stock in expected.items()]

    difference, where = max(differences, key=lambda pair: pair[0])
    if difference > TOLERANCE[setup.dtype]:
        result, why = FAILED, f"mismatch on rank {torch.distributed.get_rank()} in {where}"
    else:
        result, why = _judge_path(check, entries, setup.device, in_pieces)
    everyone = collectives.share(Verdict(result, why, paths.summary(entries), difference, losses), None, setup.device)
    verdicts = (Verdict(*fields) for fields in everyone)
    return max(verdicts, key=lambda verdict: ((OK, FELL_BACK, FAILED).index(verdict.result), verdict.difference))


def _judge_path(check: Check, entries: list[Any], device: torch.device, in_pieces: bool) -> tuple[str, str]:
    if left := [entry for entry in entries if entry.backend == "megatron" and entry.bytes]:
        return FAILED, f"not fused: {left[0].reason}"
    wants_operators = check.needs_operators and mc2.turbo_config.wants_operators(device)
    verdict = OK, ""
    for operation in check.operations:
        # Some calls leave the operators by design, as a trainable column's backward does. One of each kind is enough.
        names = (operation, operation.replace(MATMUL, EXPERTS))
        calls = [e for e in entries if e.operation in names and e.dtype.endswith(check.dtype_suffix)]
        if not calls:
            return FAILED, f"not fused: no {operation} reached mc2"
        backends, reason = {call.backend for call in calls}, calls[0].reason
        if in_pieces:
            if not any(re.search(r" x(?!1\))", call.path) for call in calls):
                return FAILED, f"not cut into pieces: {reason}"
        elif backends == {"reference"} and mc2.turbo_config.tune is None:
            return FAILED, f"not fused: {reason}"
        elif backends == {"reference"} or (wants_operators and "ascend" not in backends):
            verdict = FELL_BACK, reason
    return verdict


def _difference(found: Tensor | None, expected: Tensor | None) -> float:
    """The worst row's. It is infinite for a NaN or a missing tensor, which ``max`` would otherwise ignore."""
    if found is None or expected is None or found.shape != expected.shape:
        return math.inf
    rows = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp_min(1e-30)
    return math.inf if math.isnan(worst := float(rows.max())) else worst

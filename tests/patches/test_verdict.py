"""The statistics of --mc2-compare, on made-up steps."""

import functools
import json
from unittest import mock

import numpy as np
import pytest

from mc2.patches.monitor import verdict
from mc2.patches.monitor.step_meter import Step


def judge(seconds, tokens=512):
    rows = zip(np.asarray(seconds).tolist(), np.broadcast_to(tokens, np.shape(seconds)).tolist(), strict=True)
    return verdict.judge([tuple(Step(*x, 0, False, False) for x in zip(*row, strict=True)) for row in rows])


def test_few_pairs_get_the_textbooks_paired_t_interval():
    result = judge([[2, 2 * np.exp(gain)] for gain in (0.1, 0.2, 0.3, 0.4, 0.5)])
    margin = 4.6041 * np.sqrt(0.025 / 5)  # t for 99% at 4 degrees of freedom
    assert np.log(result["interval"]) == pytest.approx([0.3 - margin, 0.3 + margin], abs=1e-4)
    assert result["verdict"] == "no difference"
    assert (result["with_mc2"]["step_ms"], result["without_mc2"]["step_ms"]) == pytest.approx((2e3, 2e3 * np.exp(0.3)))
    assert json.loads(json.dumps(result, allow_nan=False)) == result


@pytest.mark.parametrize(("ratio", "word"), [(1.05, "faster"), (0.95, "slower"), (1, "no difference")])
def test_neither_a_stall_nor_longer_steps_in_one_arm_change_the_verdict(ratio, word):
    random = np.random.default_rng(0)
    tokens = random.integers(200, 1000, (20, 2)) + np.array([300, 0])
    seconds = tokens**1.2 * np.array([1, ratio]) * random.lognormal(0, 0.01, (20, 2))
    seconds[3, 0] *= 50
    result = judge(seconds, tokens)
    assert result["verdict"] == word and result["interval"][0] < ratio < result["interval"][1]
    assert result["without_mc2"]["step_ms"] / result["with_mc2"]["step_ms"] == pytest.approx(result["speedup"])


@pytest.mark.parametrize("pairs", [4, 20])
@pytest.mark.parametrize("longest", [129, 4096])
def test_equal_arms_are_seldom_called_different(pairs, longest):
    random, wrong = np.random.default_rng(0), 0
    with mock.patch.object(verdict, "_student_t", functools.cache(verdict._student_t)):
        for _ in range(300):
            tokens = random.integers(128, longest, (pairs, 2))
            stalls = 1 + 3 * (random.random((pairs, 2)) < 0.04)
            seconds = (200 + tokens + tokens**2 / 8000) * random.lognormal(0, 0.02, (pairs, 2)) * stalls
            wrong += judge(seconds, tokens)["verdict"] != "no difference"
    assert wrong <= 8  # 3 are expected


def test_there_is_no_verdict_where_the_steps_cannot_give_one():
    assert judge([])["speedup"] is None
    assert judge([[1, 2]])["verdict"] is None
    assert judge([[1, 2]] * 8, [[100, 200]] * 8)["verdict"] is None  # the arm and the length always went together
    assert judge([[1, 2]] * 8, 0)["verdict"] == "faster"  # no tokens were counted

"""mc2 verify, and the ranks that it and bench start."""

import re
import signal

import psutil
import pytest

from tests.support.commands import MC2, finish, run, run_as_ranks, start, succeeded

VERIFY = [*MC2, "verify", "--device", "cpu"]


@pytest.mark.megatron
def test_verify_passes_on_the_pipelined_path():
    output = succeeded(run(VERIFY)).stdout
    for section in output.split("linears\n")[1:]:
        losses = [float(loss) for loss in re.findall(r"^ +\d+ +\S+ +(\S+)", section, re.MULTILINE)]
        assert len(losses) == 6
        assert losses[-1] < losses[0]
    assert re.search(r"(?s)Trainable.*Frozen.*pipelined \(direct.*\nOK", output)


def test_verify_joins_torchruns_ranks_and_fails_when_nothing_is_fused():
    results = run_as_ranks(2, [*VERIFY, "--steps", "1", "--mc2-backend", "reference"])
    assert [result.returncode for result in results] == [1, 1]
    assert "FAILED: nothing was fused" in results[0].stdout
    assert results[1].stdout == ""


@pytest.mark.parametrize("factor", ["1.01", "float('nan')"])
def test_verify_fails_on_a_wrong_gradient_on_one_rank(factor, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import mc2.autograd.weight_grad as module\n"
        "    import mc2.autograd.gradients as user\n"
        f"    user.weight_gradient = lambda *args: module.weight_gradient(*args) * {factor}\n"
    )
    result = run([*VERIFY, "--steps", "1"], path=[tmp_path])
    assert result.returncode == 1
    assert re.search(r"FAILED: mismatch of (1.00e-02|inf) in the gradient of \S+weight \(trainable", result.stdout)


def test_an_error_on_every_rank_is_printed_once():
    result = run([*VERIFY, "--ranks", "4", "--seq-length", "30"])
    assert result.returncode == 1
    assert re.fullmatch(r"mc2 verify: rank \d failed: .* is 30. With TP=4, make it a multiple of 4.\n", result.stderr)


@pytest.mark.parametrize(
    ("command", "victim", "signal_", "status", "cause"),
    [
        ([*VERIFY, "--steps", "9999"], "rank", signal.SIGKILL, 1, "mc2 verify: rank 1 was killed by SIGKILL"),
        (
            [*MC2, "bench", "--device", "cpu", "--repeats", "9999"],
            "parent",
            signal.SIGINT,
            130,
            "mc2 bench: interrupted",
        ),
        ([*VERIFY, "--steps", "9999"], "parent", signal.SIGKILL, -signal.SIGKILL, ""),
    ],
)
def test_no_process_is_left_and_one_cause_is_printed(command, victim, signal_, status, cause):
    parent = start(command)
    assert parent.stdout.readline().startswith("mc2 ")
    ranks = sorted(psutil.Process(parent.pid).children(), key=lambda child: child.environ()["RANK"])
    assert len(ranks) == 2
    (ranks[1] if victim == "rank" else parent).send_signal(signal_)
    result = finish(parent)
    _, alive = psutil.wait_procs(ranks, timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert result.returncode == status
    assert result.stderr.startswith(cause)
    assert "Traceback" not in result.stderr

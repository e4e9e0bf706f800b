"""mc2 verify, and the ranks that it and bench start."""

import platform
import re
import signal

import psutil
import pytest
import torch

from tests.support import fake_npu
from tests.support.commands import MC2, finish, run, run_as_ranks, start, succeeded

VERIFY = [*MC2, "verify", "--device", "cpu"]
NO_OPERATORS = ("embedding", "fused loss", "MoE", "attention")


def checks_in(output, count=23):
    """Each check's result, losses and path."""
    rows = re.findall(r"^(\S.*?) +(ok|fell back|FAILED) +\S+ +(?:(\S+) -> (\S+) +)?(.*)$", output, re.MULTILINE)
    assert len(rows) == count
    return {name: (result, losses, path) for name, result, *losses, path in rows}


@pytest.fixture
def broken_mindspeed(tmp_path):
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "mindspeed" / "megatron_adaptor.py").write_text(
        "import sys\nraise ImportError(f'flags {sys.argv[1:]}, Megatron first: {\"megatron.core\" in sys.modules}')"
    )
    return tmp_path


@pytest.mark.megatron
def test_verify_passes_on_the_pipelined_path(tmp_path):
    (tmp_path / "text").write_text(__doc__ * 9)
    done = succeeded(run([*VERIFY, "--steps", "3", "--text=~/text"], HOME=str(tmp_path)))
    assert "was stopped" not in done.stderr
    output = done.stdout
    for name, (result, (first, last), path) in checks_in(output).items():
        assert (result, path[:9]) == ("ok", "" if name == "attention" else "pipelined")
        assert "x3" in path or "in pieces" not in name
        assert float(last) < float(first) if "GPT" in name or "LoRA" in name else not first
    assert f"Python {platform.python_version()}, torch {torch.__version__}, Megatron 0." in output
    assert output.endswith("\nOK: all 23 checks match stock Megatron within 1e-04 on CPU.\n")


def test_verify_reaches_every_operator_of_an_a2_and_the_fallback(broken_mindspeed):
    command = [*MC2, "verify", "--ranks", "2", "--steps", "1", "--seq-length", "8", "--no-mindspeed"]
    output = succeeded(run(command, path=[fake_npu.PATH, broken_mindspeed])).stdout
    for name, (result, _, path) in checks_in(output, count=21).items():
        assert (name, result, "ascend" in path) == (name, "ok", "in pieces" not in name and name not in NO_OPERATORS)
    assert re.match(
        r"mc2 verify: 2 NPU ranks \(Ascend910B3\).*\n.*torch_npu 2.7.1, CANN 8.3.RC1.*no MindSpeed\n", output
    )
    assert max(map(len, output.splitlines())) <= 110


@pytest.mark.slow
def test_verify_loads_mindspeed_before_megatron_and_keeps_its_flags_from_it(broken_mindspeed):
    result = run([*MC2, "verify", "--ranks", "2"], path=[fake_npu.PATH, broken_mindspeed])
    assert result.returncode == 1
    assert re.search(r"ImportError: flags \[\], Megatron first: False\n.*add --no-mindspeed", result.stderr)


@pytest.mark.slow
def test_verify_joins_torchruns_ranks_and_fails_when_nothing_is_fused():
    results = run_as_ranks(2, [*VERIFY, "--steps", "1", "--seq-length", "8", "--mc2-backend", "reference"])
    assert [result.returncode for result in results] == [1, 1]
    assert results[0].stdout.count("\n    not fused: chosen in the settings\n") == 11
    assert "\nFAILED: 11 of 23 checks" in results[0].stdout
    assert results[1].stdout == ""


@pytest.mark.slow
def test_an_error_on_every_rank_is_printed_once():
    result = run([*VERIFY, "--ranks", "4", "--seq-length", "30"])
    assert result.returncode == 1
    assert re.fullmatch(r"mc2 verify: rank \d failed: .* is 30. With TP=4, make it a multiple of 4.\n", result.stderr)


@pytest.mark.slow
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

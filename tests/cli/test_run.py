"""mc2 run."""

import re
import sys
from unittest import mock

import pytest

import mc2
from tests.support.commands import MC2, ROOT, run, run_as_ranks, succeeded

SCRIPT = ROOT / "examples" / "train_core_gpt.py"


def losses(result):
    found = [float(loss) for loss in re.findall(r"loss (\S+)", succeeded(result).stdout)]
    assert len(found) == 5
    return found


@pytest.mark.megatron
def test_the_flag_fuses_a_script_that_has_never_heard_of_it(tmp_path):
    stock, _ = run_as_ranks(2, [*MC2, "run", SCRIPT])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone", "--local-addr", "127.0.0.1"]
    flags = ["--use-mc2", "--mc2-chunks=3", "--mc2-profile", tmp_path, "--mc2-profile-steps", "2"]
    # The flags go to a launcher, and reach the ranks as they would from any script that starts its own.
    fused = run([*MC2, "run", *torchrun, SCRIPT, *flags, "--steps", "5"])
    assert losses(fused) == pytest.approx(losses(stock), rel=1e-5)
    assert "mc2:" not in stock.stderr
    assert fused.stderr.count("mc2: on rank 0") == 1
    assert "never imported" not in fused.stderr and "bypassed" not in fused.stderr
    assert " x3)" in fused.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank0.json", "rank1.json"]
    assert re.search(r"all_gather_matmul 256x128x192 .*\)\s+4\s", fused.stdout)  # two layers, two steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "flags", "message"),
    [
        (1, [], r"no layer was fused.*--tensor-model-parallel-size"),
        (2, ["--no-sequence-parallel"], "--sequence-parallel"),
    ],
)
def test_a_job_that_cannot_be_fused_is_told_the_mend(world, flags, message):
    result = run_as_ranks(world, [*MC2, "run", SCRIPT, "--use-mc2", *flags])[0]
    assert losses(result)
    assert re.search(message, result.stderr)


@pytest.mark.slow
def test_a_script_keeps_its_arguments_folder_and_exit_status_and_its_child_stays_light(tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    script = tmp_path / "my script.py"
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    child = (
        "import os, sys, sitecustomize\n"
        "print(sitecustomize.mine, {'torch', 'mc2'} & set(sys.modules), os.environ['MC2_FLAGS'])"
    )
    script.write_text(
        "import subprocess, sys, neighbour\n"
        "print(__name__, sys.argv[1:], 'megatron' in sys.modules, flush=True)\n"
        f"subprocess.run([sys.executable, '-c', {child!r}])\n"
        "sys.exit(7)"
    )
    words = ["--use", "a $b; 'c'", "-h", "--mc", "", "--", "-1"]
    before = ["--mc2-lora-rank", "2", "--mc2-lora-targets", "linear_qkv", "linear_proj"]
    recompute = "--no-mc2-all-gather-recomputation"
    result = run([*MC2, "run", *before, script, words[0], "--use-mc2", words[1], recompute, *words[2:]], [tmp_path])
    passed_on = f"--use-mc2 {recompute} --mc2-lora-rank=2 --mc2-lora-targets=linear_qkv,linear_proj"
    assert (result.returncode, result.stdout) == (7, f"__main__ {words} False\nTrue set() {passed_on}\n")


def test_layers_that_bypass_megatrons_are_named(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, megatron.core\n"
        "class OtherRowLinear(torch.nn.Module): config = None\n"
        "torch.nn.Module().linear_fc2 = OtherRowLinear()\n"
    )
    result = succeeded(run([*MC2, "run", "-m", "job", "--use-mc2"], path=[tmp_path]))
    assert "OtherRowLinear (linear_fc2) is not one of Megatron's own" in result.stderr
    assert "no layer was fused" not in result.stderr  # the script ran no model


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "no script 'absent.py'"),
        ([SCRIPT, "--mc2-chunk", "2"], "Did you mean --mc2-chunks?"),
        ([SCRIPT, "--use_mc2"], "Did you mean --use-mc2?"),
        ([SCRIPT, "--mc2-profile", SCRIPT], "train_core_gpt.py is not a folder"),
        ([SCRIPT, "--mc2-chunks", "0"], "must be a whole number of 1 or more"),
        ([SCRIPT, "--use-mc2", "--use-ascend-coc"], "Drop --use-ascend-coc"),
    ],
)
def test_a_bad_command_line_names_the_mend(words, message, capsys):
    from mc2.cli import main

    with pytest.raises(SystemExit, match="2"):
        main(["run", *map(str, words)])
    assert message in capsys.readouterr().err


def test_the_version_needs_no_installation(capsys):
    from mc2.cli import main

    with mock.patch("importlib.metadata.Distribution.discover", return_value=[]), pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mc2 {mc2.__version__}\n"


@pytest.mark.slow
def test_importing_and_enabling_mc2_leave_torch_alone():
    program = (
        "import sys, torch; before = torch.cuda.current_device, torch.empty\n"
        "import mc2; assert not {'megatron', 'torch_npu'} & set(sys.modules)\n"
        "mc2.enable(); assert before == (torch.cuda.current_device, torch.empty)"
    )
    succeeded(run([sys.executable, "-c", program], TORCH_DEVICE_BACKEND_AUTOLOAD="0", MC2_FLAGS="--use-mc2"))

"""Flags as people type them, in a parser that ignores what it does not know."""

import argparse

import pytest

import mc2


def parse(line):
    return mc2.add_arguments(argparse.ArgumentParser(allow_abbrev=False)).parse_known_args(line.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((flag, "Did you mean --use-mc2?") for flag in ("--use_mc2", "--USE-MC2", "-use-mc2", "\N{EM DASH}usemc2")),
        ("--mc2_lora_rank=4", "Did you mean --mc2-lora-rank?"),
        ("--no_mc2_all_gather_recomputation", "Did you mean --no-mc2-all-gather-recomputation?"),
        ("--mc2-all-gather-recomputation False", "write --no-mc2-all-gather-recomputation"),
        ("--mc2-all-gather-recomputation=off", "write --no-mc2-all-gather-recomputation"),
        ("--use-mc2 0", "leave it out"),
        ("-- --use-mc2", "Put it earlier"),
    ],
)
def test_a_mistyped_flag_is_refused_with_the_right_one(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "targets", "rest"),
    [
        ("--mc2-lora-targets linear_qkv linear_proj mlp.* --lr 1", "linear_qkv,linear_proj,mlp.*", "--lr 1"),
        ("--mc2-lora-targets=linear_qkv output_layer", "linear_qkv,output_layer", ""),
        ("--mc2-lora-targets linear_qkv linear_probe.py linear_fc1", "linear_qkv", "linear_probe.py linear_fc1"),
        ("--mc2-lora-targets linear_qkv train", "linear_qkv", "train"),
        ("--mc2-lora-targets linear_qkv -m linear", "linear_qkv", "-m linear"),
        ("--mc2 --use-ascend-mc2 --moe-bmm-mc2 mc2-run", None, "--mc2 --use-ascend-mc2 --moe-bmm-mc2 mc2-run"),
    ],
)
def test_targets_may_be_separate_words_and_other_words_stay_the_scripts(line, targets, rest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "linear_probe.py").touch()
    args, left = parse(line)
    assert (args.mc2_lora_targets, left) == (targets, rest.split())


def test_the_scripts_own_flags_are_its_own(monkeypatch):
    parser = mc2.add_arguments(argparse.ArgumentParser())
    parser.add_argument("--mc2_note")
    monkeypatch.setattr("sys.argv", ["job.py", "--mc2_note", "a", "--use-mc2"])
    args = parser.parse_args()
    assert (args.mc2_note, args.use_mc2) == ("a", True)

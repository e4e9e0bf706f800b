"""mc2 estimate, as a user types it."""

import contextlib
import dataclasses
import io
import json
import re
from pathlib import Path

import pytest

from mc2.cli import estimate, main
from mc2.core.arguments import flag_of
from mc2.core.config import SWITCH, Settings
from tests.support import hf_models
from tests.support.commands import MC2, run, succeeded
from tests.support.estimates import apart

RATES = Path(__file__).parents[1] / "stored/bench-rates-v1.json"
LLAMA = "--model llama2-70b --machine a2"


def printed(words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["estimate", *words.split()]) == 0
    return out.getvalue()


def layer_ms(text):
    """By the label of each row of the times."""
    return {
        label: float(ms) for label, ms in re.findall(r"^((?:stock|mc2).*?)  +([\d.]+) +[\d.]+x", text, re.MULTILINE)
    }


@pytest.mark.megatron
@apart
def test_it_prints_the_paths_then_the_times_then_what_they_assume():
    text = printed("--model qwen2.5-7b --machine A2 --ranks 2 --seq-length 1024 --micro-batch-size 2 --frozen")
    assert re.search(r"forward +linear_qkv +all_gather_matmul +2048 x 3584 x 2304 .* ascend ", text)
    assert re.search(r"backward +output_layer .* pipelined .* take 256 <= k < 65535, not k = 76032", text)
    assert re.search(r"PATHS.*NOT measurements.*hides 80%", text, re.DOTALL)
    ms = layer_ms(text)
    assert list(ms) == [
        *("stock", "mc2", "mc2, if the operators hid nothing", "mc2, if the operators hid all they can"),
        *("mc2, with --mc2-backend pipelined", "stock, on a free link"),
    ]
    assert ms["stock, on a free link"] < ms["mc2, if the operators hid all they can"] < ms["mc2"] < ms["stock"]


@pytest.mark.megatron
@apart
def test_each_flag_that_is_taken_changes_the_times():
    def ours(flags):
        return layer_ms(printed(f"{LLAMA} {flags}"))["mc2"]

    default, lora = layer_ms(printed(f"{LLAMA} --use-mc2")), "--mc2-lora-rank 16"
    assert ours("--mc2-backend pipelined") == default["mc2, with --mc2-backend pipelined"] != default["mc2"]
    assert ours("--operators-hide 0") == default["mc2, if the operators hid nothing"] != default["mc2"]
    assert ours("--no-mc2-all-gather-recomputation") != default["mc2"]
    assert ours("--mc2-schedule serial --mc2-backend pipelined") != default["mc2, with --mc2-backend pipelined"]
    assert ours("--mc2-chunks 7 --mc2-backend pipelined") != default["mc2, with --mc2-backend pipelined"]
    assert ours(f"{lora} --mc2-lora-targets linear_qkv linear_fc1") < ours(lora) < ours(f"{lora} --mc2-lora-dropout .1")


@pytest.mark.megatron
@apart
def test_other_machines_and_larger_groups():
    text = printed(f"--model small --machine {RATES}")
    assert re.search(r"on 2 ranks .*float32.*on cpu, not on an NPU.*were\s+measured", text, re.DOTALL)
    assert "operators hid" not in text
    text = printed("--model llama2-70b --machine a3 --ranks 16")
    assert re.search(r"16 +1 +yes +ascend.*fewer query groups \(8\).*There are no times", text, re.DOTALL)


@pytest.mark.megatron
@hf_models.needs_hf
@apart
def test_only_the_config_of_a_hugging_face_model_is_read(tmp_path):
    for family, has_mlp in (("qwen3", True), ("qwen3_moe", False)):
        config = hf_models.SMALL | hf_models.FAMILIES[family] | {"model_type": family, "head_dim": 16}
        (tmp_path / "config.json").write_text(json.dumps(config))
        text = printed(f"--model {tmp_path} --machine a100 --ranks 2 --seq-length 8")
        assert re.search(r"linear_qkv .* 8 x 32 x 128 .*linear_proj .* 8 x 64 x 32 ", text, re.DOTALL)
        assert "The vocabulary of 101 is padded to 256" in text
        assert ("8 x 32 x 48" in text, "LEFT OUT" in text) == (has_mlp, not has_mlp)


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr(estimate.ranks, "prepare_megatron", lambda *_: pytest.fail("it was not refused"))

    def said(words):
        with contextlib.suppress(SystemExit):
            assert main(["estimate", *words.split()]) == 1
        return capsys.readouterr().err

    return said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--model llama2-70 --machine a2", "The presets are small, llama2-7b"),
        ("--model small --machine a4", "is no file, and none of a2, a3, a100, h100"),
        ("--model small --machine .", "is a folder"),
        ("--model qwen2.5-7b --machine a2", "28 attention heads over 8 ranks. Give --ranks one of 2, 4."),
        ("--model qwen2.5-7b --machine a2 --ranks 7", "4 query groups over 7 ranks"),
        (f"{LLAMA} --ranks 1", "2 or more"),
        (f"{LLAMA} --seq-length 4095", "Try --seq-length 4096"),
        (f"{LLAMA} --micro-batch-size {10**15}", "no device holds"),
        (f"--model small --machine {RATES} --ranks 8", "was measured on 2 ranks"),
        ("--model small --machine h100 --mc2-backend ascend", "needs an NPU"),
        ("--model small --machine h100 --operators-hide 0.5", "has no effect"),
        (f"{LLAMA} --mc2-backend pipelined --operators-hide 0.5", "has no effect"),
        (f"{LLAMA} --operators-hide 80", "from 0 to 1"),
        (f"{LLAMA} --mc2-lora-dropout 0.1", "Add --mc2-lora-rank"),
        (f"{LLAMA} --mc2-chunk 2", "Did you mean --mc2-chunks"),
    ],
)
def test_bad_input_is_refused_with_its_fix(words, said, refusal):
    assert said in refusal(words)


def test_every_setting_that_is_not_modelled_is_refused(refusal):
    for field in (field for field in dataclasses.fields(Settings) if field.name not in estimate._MODELLED):
        kind = field.metadata["kind"]
        value = "" if kind is SWITCH else kind.metavar.strip("{}").split(",")[-1] if "{" in kind.metavar else "20"
        assert f"{flag_of(field.name)} cannot be estimated" in refusal(f"{LLAMA} {flag_of(field.name)} {value}")


@pytest.mark.slow
def test_from_a_measured_file_to_an_estimate(tmp_path):
    file = tmp_path / "machine.json"
    measured = succeeded(run([*MC2, "bench", "--device", "cpu", "--cases", "rates", "--repeats", "1", "--json", file]))
    assert "rates: matmul" in measured.stdout
    result = succeeded(run([*MC2, "estimate", "--model", "small", "--machine", file]))
    assert f"Matmuls at {json.loads(file.read_text())['rates']['tflops']:.3g} TFLOPS" in result.stdout
    assert not result.stderr

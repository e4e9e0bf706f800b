"""mc2 bench: that it runs and reports. Speed itself is never asserted."""

import argparse
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mc2.bench import link, memory, rates, results
from mc2.bench.shapes import MODELS, Shape, parse_shape
from mc2.cli import main, ranks
from tests.support import fake_npu, models
from tests.support.commands import MC2, run, succeeded
from tests.support.pool import on_ranks

STORED = Path(__file__).parents[1] / "stored"
QUICK = [*MC2, "bench", "--device", "cpu", "--repeats", "2", "--shape", "32x16x8"]


@pytest.mark.slow
def test_bench_writes_a_table_json_and_a_chart(tmp_path):
    outputs = ["--json=~/results.json", "--chart=~/chart.png"]
    cases = ["--cases", "ops", "layers", "step", "--seq-length", "2"]
    result = succeeded(run([*QUICK, *cases, *outputs], HOME=str(tmp_path)))
    document = json.loads((tmp_path / "results.json").read_text())
    assert (document["version"], document["device"], document["ranks"], len(document["cases"])) == (1, "cpu", 2, 8)
    for case in document["cases"]:
        parts = [] if "GPT" in case["name"] else ["GEMM alone", "transfer alone"]
        assert list(case["contenders"]) == [
            *parts,
            "stock",
            "serial",
            "chunked",
            "mc2",
            *["direct"] * ("matmul" in case["name"]),
        ]
        stock, ours = case["contenders"]["stock"], case["contenders"]["mc2"]
        assert 0 < ours["quartiles_ms"][0] <= ours["median_ms"] <= ours["quartiles_ms"][1]
        assert ours["saved_bytes"] <= stock["saved_bytes"]
        assert f"{case['name']}: {case['shape']}" in result.stdout
        paths = [figures["path"] for figures in case["contenders"].values()]
        assert re.fullmatch(
            r"(torch,torch \([a-z, -]+\),)?megatron,.+,pipelined \(chunked .*x4.*\),.+", ",".join(paths)
        )
        assert all(f"  {path}\n" in result.stdout for path in paths)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_each_further_case_has_its_own_baseline():
    result = succeeded(run([*QUICK, "--cases", "lora", "all-reduce", "uneven", "quantized", "fp8", "moe", "loss"]))
    titles = re.findall(r"^\[\d+/\d+\] (.+):", result.stdout, re.MULTILINE)
    assert "output layer and loss, frozen" in titles
    assert titles[-2:] == ["all_gather_matmul, int8", "all_gather_matmul, fp8"]  # no 16-bit case gets their group
    assert "MoE layer, one expert a rank" in result.stdout
    assert "matmul_all_reduce: 32x16x8" in result.stdout
    for baseline, cases in {
        "mc2, no adapter": 3,
        "mc2, padded": 2,
        "16-bit transfer alone": 2,
        "mc2, full precision": 1,
    }.items():
        assert result.stdout.count(f'x the speed of "{baseline}"') == cases


def test_each_case_reaches_its_operator_on_an_a2(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(  # an A2 has no fp8
        "import torch\n"
        "def to(tensor, *args, _real=torch.Tensor.to, **options):\n"
        "    if any(arg is torch.float8_e4m3fn for arg in args):\n"
        "        raise RuntimeError('aclnnCast failed')\n"
        "    return _real(tensor, *args, **options)\n"
        "torch.Tensor.to = to\n"
    )
    options = ["--ranks", "2", "--repeats", "1", "--shape", "8x256x8", "--json", tmp_path / "results.json"]
    result = run([*MC2, "bench", *options, "--cases", "quantized", "ops", "all-reduce"], path=[fake_npu.PATH, tmp_path])
    assert "The fp8 case is left out: this device cannot convert to fp8" in succeeded(result).stdout
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    names = ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce", "all_gather_matmul, int8")
    assert {case["name"]: case["contenders"]["mc2"]["path"] for case in cases} == dict.fromkeys(names, "ascend")


@pytest.mark.parametrize("world", [2, 4, 8, 16, 32])
def test_the_widened_step_is_within_the_operators_limits(world):
    model = MODELS["small"].widened(256 * world)
    assert min(min(shape.k, shape.n) for _, shape in model.linears(world)) == 256
    assert model.vocabulary // world >= 256
    assert model.query_groups % world == 0


def test_an_output_that_is_no_regular_file_is_refused_before_the_ranks_start(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--json", str(tmp_path / "pipe")])
    assert "Name a regular file" in capsys.readouterr().err


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What bench says in place of starting its ranks, or None if it would start them."""
    monkeypatch.setattr(ranks, "launch", lambda *_: 0)

    def said(*words):
        try:
            main(["bench", *map(str, words)])
        except SystemExit:
            return capsys.readouterr().err.splitlines()[-1]
        return None

    return said


@pytest.mark.parametrize(
    ("flag", "ignored_with", "read_with"),
    [
        ("--shape 8x8x8", "--cases step", "--cases step ops"),
        ("--model small", "--cases moe", "--cases loss"),
        ("--model small", "--cases ops --shape 8x8x8", "--shape 8x8x8"),
        ("--seq-length 8", "--shape 8x8x8", ""),
        ("--seq-length 8", "--cases ops loss", "--cases ops --model small"),
        ("--mc2-all-gather-recomputation", "--cases ops lora", "--cases layers"),
        ("--mc2-tune plans.json", "--cases loss", "--cases ops"),
        ("--mc2-chunks 2", "--cases rates", "--cases rates ops"),
        ("--shape 8x8x8", "--cases rates", "--cases rates ops"),
        ("--chart new.png", "--cases rates", "--cases rates ops"),
    ],
)
def test_a_flag_that_the_chosen_cases_ignore_is_refused(flag, ignored_with, read_with, refusal):
    assert f"{flag.split()[0]} has no effect" in refusal(*f"{flag} {ignored_with}".split())
    assert refusal(*f"{flag} {read_with}".split()) is None


def test_only_its_own_json_is_replaced(refusal, tmp_path):
    ours, file = json.loads((STORED / "bench-v1.json").read_text()), tmp_path / "results.json"
    for content in ("", json.dumps(ours), (STORED / "bench-rates-v1.json").read_text()):
        file.write_text(content)
        assert refusal("--json", file) is None
    changed = [ours | {"version": 2}, ours | {"notes": "mine"}, {"version": 1}, [1]]
    for content in (
        (STORED / "tuning-v1.json").read_bytes(),
        b"\xff notes",
        *(json.dumps(x).encode() for x in changed),
    ):
        file.write_bytes(content)
        assert "cannot tell that it wrote" in refusal("--json", file)
        assert file.read_bytes() == content
    assert "name one file" in refusal("--json", tmp_path / "new.svg", "--chart", tmp_path / "new.svg")


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_only_its_own_chart_is_replaced(suffix, refusal, tmp_path):
    from matplotlib.figure import Figure

    file = tmp_path / f"chart.{suffix}"
    results.draw_chart(json.loads((STORED / "bench-v1.json").read_text()), file)
    assert refusal("--chart", file) is None
    (figure := Figure(figsize=(9, 3.1))).subplots().bar([0, 1], [1, 2])
    figure.savefig(file, dpi=110)
    assert "cannot tell that it wrote" in refusal("--chart", file)
    file.write_text("notes")
    assert "cannot tell that it wrote" in refusal("--chart", file)


def test_the_readmes_command_can_draw_its_chart_again(refusal, tmp_path):
    assert refusal("--chart", shutil.copy(STORED.parents[1] / "docs/speed.png", tmp_path)) is None
    assert "cannot tell" in refusal("--chart", shutil.copy(STORED.parents[1] / "docs/fp8.png", tmp_path))


@pytest.mark.slow
def test_link_limits_only_a_private_loopback():
    with pytest.raises(RuntimeError, match="not in a private network namespace"):
        link.set_rate(1e9)
    result = run([*QUICK, "--cases", "ops", "--link", "500mbit"])
    if "--link needs" in result.stderr:
        pytest.skip(result.stderr)
    assert "link 0.5 Gbit/s" in succeeded(result).stdout
    outside = subprocess.run(
        ["tc", "qdisc", "show", "dev", "lo"], capture_output=True, env={"PATH": link._PATH}, check=True
    )
    assert b"tbf" not in outside.stdout


def test_link_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(link, "_PATH", "")
    with pytest.raises(SystemExit, match=r"`unshare` command\. Install util-linux"):
        link.enter_private_namespace([])


def test_rates_and_shapes_are_read_as_people_type_them():
    assert link.parse_link("1gbit") == link.parse_link(" 1000 Mbit/s") == link.Link(rate=1e9)
    assert link.parse_link(".75x") == link.Link(ratio=0.75)
    assert (
        parse_shape("8x4x2") == parse_shape("8 \N{MULTIPLICATION SIGN} 4X2") == parse_shape("8,4,2") == Shape(8, 4, 2)
    )
    for parse, text in [(link.parse_link, t) for t in ("1", "0x", "1gbit; ls")] + [(parse_shape, "8x0x2")]:
        with pytest.raises(argparse.ArgumentTypeError, match="such as"):
            parse(text)


def test_rates_describe_one_link(refusal):
    assert "Give one --link" in refusal("--cases", "rates", "--link", "1gbit", "2gbit")


def test_a_line_through_a_collectives_times_has_no_negative_part():
    assert rates.line_through((16, 64, 256), (69, 201, 729)) == pytest.approx((25, 2.75))
    assert rates.line_through((2, 8), (10, 70)) == (0, 8)
    assert rates.line_through((2, 8), (60, 40)) == (0, 10)


def test_a_named_models_linears():
    shapes = [str(shape) for _, shape in MODELS["llama2-70b"].linears(8)]
    assert shapes == ["4096x8192x1280", "4096x1024x8192", "4096x8192x7168", "4096x3584x8192"]
    shapes = [str(shape) for _, shape in MODELS["qwen3-32b"].linears(8)]  # its heads are wider than hidden / heads
    assert shapes == ["4096x5120x1280", "4096x1024x5120", "4096x5120x6400", "4096x3200x5120"]


def test_efficiency_is_measured_against_the_serial_pair_not_against_stock():
    times = {"GEMM alone": 100, "stock": 300, "serial": 200, "mc2": 120, "mc2, padded": 180}
    variants = {name: {"median_ms": ms} for name, ms in times.items()}
    results.add_ratios(variants)
    assert variants["mc2"] == {"median_ms": 120, "speedup": 2.5, "overlap_efficiency": 0.8}
    assert variants["mc2, padded"]["mc2_speedup"] == 1.5


@on_ranks(1, cpu_only=True)
def test_peak_memory_counts_what_is_alive_at_once():
    models.start()
    x = torch.ones(1000, requires_grad=True)

    def work():
        for _ in range(3):
            (x.view(10, 100) + 1).sin()

    assert memory.measure_memory(work, x.device)[0] == 8000

"""From the rates that mc2 bench measures to the machine that mc2 estimate models."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from mc2.bench import rates
from mc2.bench.shapes import Shape
from mc2.cli import bench
from mc2.estimate.clock import elapsed_us
from mc2.estimate.events import Transfer
from mc2.estimate.machines import Device
from mc2.estimate.measured import machine_of, read_machine
from tests.support import models
from tests.support.pool import on_ranks

STORED = Path(__file__).parents[1] / "stored"
DOCUMENT = json.loads((STORED / "bench-rates-v1.json").read_text())


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_the_model_gives_back_the_times_from_which_the_rates_came():
    """Each variant really runs, and a script stands in for the clock."""
    script = {"matmul": 2.0, "copy": 0.5, "1": 1.5, "2": 2.5, "apart": 4.0, "together": 4.5}

    def milliseconds(variants, repeats, device):
        for variant in variants:
            variant.run()
        return [[script[variant.name.split()[-1]]] for variant in variants]

    device = torch.device("cpu")
    with mock.patch.multiple(rates, milliseconds=milliseconds, _ON_CPU=(Shape(100, 100, 100), (1, 2))):
        found = rates.measure(models.start(), device, torch.float32, 1)
    machine = machine_of(json.loads(json.dumps(bench.describe(device, "float32") | {"rates": found})))
    assert (machine.device, machine.measured_on) == (Device("cpu", None, torch.float32), 2)
    assert (machine.tflops, machine.memory_gb_s) == pytest.approx((0.001, 4 * 2**20 / 0.5e6))
    for name in rates.COLLECTIVES:
        half_of_two_mib = Transfer(name, 2**20, "")
        assert elapsed_us([half_of_two_mib], machine, 2) == pytest.approx(2500)
        assert found[name] == pytest.approx({"fixed_us": 500, "us_per_mib": 1000, "compute_us_per_mib": 250})


def test_a_stored_file_is_read_however_it_was_saved(tmp_path):
    expected = read_machine(STORED / "bench-rates-v1.json")
    assert (expected.tflops, expected.measured_on, expected.one_queue) == (DOCUMENT["rates"]["tflops"], 2, False)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "saved.json").write_text(json.dumps(DOCUMENT, indent=4), encoding=encoding, newline="\r\n")
        assert read_machine(tmp_path / "saved.json") == expected


def test_a_file_from_an_accelerator_brings_its_rules():
    on_npus = DOCUMENT | {"device": "npu", "dtype": "float16", "rates": DOCUMENT["rates"] | {"soc_version": 251}}
    assert machine_of(on_npus).device == Device("npu", 251, torch.float16)
    assert machine_of(DOCUMENT | {"device": "cuda"}).one_queue


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ((STORED / "bench-v1.json").read_text(), "no rates. Measure one with: mc2 bench --cases rates --json"),
        ((STORED / "tuning-v1.json").read_text(), "mc2 bench did not write it"),
        ("", "is not JSON"),
        ("[]", "not a JSON object"),
        ({"version": 2}, "newer mc2"),
        ({"ranks": 1}, "ranks must be a number above 1, not 1"),
        ({"dtype": ["float32"]}, "dtype must be one of"),
        ({"device": "npu"}, "rates.soc_version must be a number"),
        ({"rates": None}, "must be a number"),
        ({"rates": DOCUMENT["rates"] | {"tflops": 0}}, "rates.tflops must be a number above 0, not 0"),
        ({"rates": DOCUMENT["rates"] | {"tflops": float("nan")}}, "rates.tflops must be"),
        ({"rates": DOCUMENT["rates"] | {"gather": {"fixed_us": "60"}}}, "rates.gather.fixed_us must be"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_machine_is_refused(content, said, tmp_path):
    (tmp_path / "file.json").write_text(content if isinstance(content, str) else json.dumps(DOCUMENT | content))
    with pytest.raises(ValueError, match=f"cannot use the machine .*file.json: .*{said}"):
        read_machine(tmp_path / "file.json")

"""Reads a machine from the JSON of ``mc2 bench --cases rates``."""

import math
from pathlib import Path
from typing import Any

import torch

from mc2.bench.outputs import FORMAT_VERSION
from mc2.bench.rates import COLLECTIVES
from mc2.core.devices import DIST_BACKEND
from mc2.core.errors import Mc2ValueError
from mc2.core.files import check_regular
from mc2.estimate.machines import NODE, Collective, Device, Machine
from mc2.hf.checkpoint import cannot_use, read_json

_MEASURE = "Measure one with: mc2 bench --cases rates --json FILE"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def read_machine(file: Path) -> Machine:
    with cannot_use(f"the machine {file}"):
        check_regular(file)
        return machine_of(read_json(file))


def machine_of(document: dict[str, Any]) -> Machine:
    version = document.get("version")
    if not {"setup", "cases"} <= document.keys() or not isinstance(version, int | float):
        raise Mc2ValueError(f"mc2 bench did not write it. {_MEASURE}")
    if version > FORMAT_VERSION:
        raise Mc2ValueError(f"it has version {version}, from a newer mc2. Upgrade mc2.")
    if "rates" not in document:
        raise Mc2ValueError(f"it has the times of other cases, and no rates. {_MEASURE}")
    ranks, device_type = int(_number(document, "ranks", above=1)), _one_of(document, "device", DIST_BACKEND)
    soc_version = int(_number(document, "rates.soc_version")) if device_type == "npu" else None
    gather, scatter, all_to_all = (
        # The file has the rates of its own number of ranks, which a mesh scales from a whole node's.
        Collective(
            _number(document, f"rates.{name}.fixed_us"),
            _number(document, f"rates.{name}.us_per_mib") * ranks / NODE,
            _number(document, f"rates.{name}.compute_us_per_mib") * ranks / NODE,
        )
        for name in COLLECTIVES
    )
    return Machine(
        str(document.get("hardware")) + ", oversubscribed" * bool(document.get("oversubscribed")),
        Device(device_type, soc_version, _DTYPES[_one_of(document, "dtype", _DTYPES)]),
        _number(document, "rates.tflops", above=0),
        math.ceil(_number(document, "rates.cores", above=0)),
        _number(document, "rates.memory_gb_s", above=0),
        gather,
        scatter,
        all_to_all,
        "These were measured, and so was the time that each takes from a matmul beside it.",
        mesh=True,
        one_queue=device_type == "cuda",
        measured_on=ranks,
    )


def _number(document: dict[str, Any], path: str, above: int | None = None) -> float:
    found: Any = document
    for key in path.split("."):
        found = found.get(key) if isinstance(found, dict) else None
    if type(found) in (int, float) and 0 <= found < math.inf and (above is None or found > above):
        return found
    wanted = "of 0 or more" if above is None else f"above {above}"
    raise Mc2ValueError(f"its {path} must be a number {wanted}, not {found!r}. {_MEASURE}")


def _one_of(document: dict[str, Any], key: str, names: dict[str, Any]) -> str:
    if str(found := document.get(key)) not in names:
        raise Mc2ValueError(f"its {key} must be one of {', '.join(names)}, not {found!r}. {_MEASURE}")
    return str(found)

"""The file of tuned plans (docs/speed.md gives the format)."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from mc2.core.call import ALL_REDUCE, ASCEND, REFERENCE, SERIAL, BackendPlan
from mc2.core.files import check_regular, replacing

VERSION = 2


def read(path: Path, machine: str, shape: str) -> BackendPlan | None:
    """The stored plan, if there is one. A file that cannot be used raises ValueError."""
    entry = _load(path)["plans"].get(machine, {}).get(shape)
    return None if entry is None else _plan(entry)


def add(path: Path, machine: str, shape: str, plan: BackendPlan, milliseconds: dict[str, float]) -> None:
    """Store one plan, and keep whatever other groups have stored meanwhile."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=60):
        document = _load(path)
        document["plans"].setdefault(machine, {})[shape] = {**plan._asdict(), "milliseconds": milliseconds}
        with replacing(path) as draft:
            draft.write_text(json.dumps(document, indent=1) + "\n")


def _load(path: Path) -> dict[str, Any]:
    try:
        check_regular(path)
        content = path.read_bytes() if path.exists() else b""
        document: Any = json.loads(content) if content.strip() else {"version": VERSION, "plans": {}}
        if type(document["version"]) is not int:
            raise ValueError(f"the version must be a whole number, not {document['version']!r}")
        if document["version"] in (1, VERSION):
            for shapes in document["plans"].values():
                for shape, entry in shapes.items():
                    _plan(entry)
                    if document["version"] == 1:
                        _upgrade(shape, entry)
            return document | {"version": VERSION}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"the tuning file {path} is damaged or unreadable ({type(error).__name__}: {error}). "
            "Repair it, delete it to tune again, or name another file."
        ) from error
    raise ValueError(
        f"the tuning file {path} has format version {document['version']!r}, and this mc2 reads 1 to {VERSION}. "
        "Upgrade mc2, or name another file."
    )


def _upgrade(shape: str, entry: dict[str, Any]) -> None:
    """Early releases said ``collective`` for today's ``chunked``. One version 1 file can hold both meanings.

    Later releases timed both schedules, except for an all-reduce, where they are the same.
    """
    timings = entry.get("milliseconds") or {}
    timed = " ".join(timings)
    if "collective" in timed and "chunked" not in timed and not shape.startswith(ALL_REDUCE):
        entry["schedule"] = entry["schedule"].replace("collective", "chunked")
        entry["milliseconds"] = {plan.replace("collective", "chunked"): ms for plan, ms in timings.items()}


def _plan(entry: dict[str, Any]) -> BackendPlan:
    plan = BackendPlan(entry["backend"], entry["schedule"], entry["chunks"])
    is_cut = plan.backend == "pipelined" and plan.schedule in ("direct", "collective", "chunked", "features")
    if plan in (ASCEND, REFERENCE) or (type(plan.chunks) is int and plan.chunks >= 1 and (is_cut or plan == SERIAL)):
        return plan
    raise ValueError(f"{entry} is not a plan")

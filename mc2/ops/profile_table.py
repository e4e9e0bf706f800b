"""What a profile prints: a line for each kind of call, and then how much transfer is still exposed."""

from typing import Any

from tabulate import tabulate

from mc2.core import state
from mc2.core.call import ASCEND
from mc2.ops import matmul_alone, reporting
from mc2.ops.timeline import Line, Sheet


def text(sheet: Sheet) -> str:
    if not sheet.lines:
        return "Exposed transfer: not known, because no transfer came to mc2."
    rows, exposed_ms, untimed = [], 0.0, 0
    for (layer, plan, _), line in sorted(sheet.lines.items(), key=lambda item: -item[1].ms):
        row: dict[str, Any] = {"call": _name(line), "layer": layer, "path": str(plan), "calls": line.calls}
        rows.append(row)
        if plan == reporting.STOCK:
            continue
        waiting: float | None = line.waiting_ms
        alone = matmul_alone.milliseconds(line) if plan == ASCEND and line.calls else None
        if plan == ASCEND:
            waiting = None if alone is None else max(line.ms - alone * line.calls, line.waiting_ms)
            untimed += line.calls * (alone is None)
        exposed_ms += waiting or 0.0
        row |= {
            "total ms": line.ms,
            "total share": f"{line.ms / sheet.ms:.1%}",
            "ms a call": line.ms / max(line.calls, 1),
            "matmul alone": alone,
            "waiting ms": waiting,
            "waiting share": None if waiting is None else f"{waiting / sheet.ms:.1%}",
            "MB sent": line.bytes_sent / 1e6,
        }
    headers = [name for name in max(rows, key=len) if any(row.get(name) not in (None, "") for row in rows)]
    table = [[row.get(name) for name in headers] for row in rows]
    alignment = ["left" if name in ("call", "layer", "path") else "right" for name in headers]
    lines = tabulate(table, headers, floatfmt=".3f", colalign=alignment)
    return f"{lines}\n{_last_line(sheet, exposed_ms, untimed)}"


def _name(line: Line) -> str:
    rows = "..".join(map(str, sorted({line.fewest, line.most})))
    return line.call.describe(rows) + ", backward" * line.call.is_backward


def _last_line(sheet: Sheet, exposed_ms: float, untimed: int) -> str:
    fell_back = sum(line.calls for (_, plan, _), line in sheet.lines.items() if plan == reporting.STOCK)
    omissions = {
        "calls that fell back to Megatron": fell_back,
        "linears that bypassed mc2": len(reporting.find_bypassed()),
        "layers that --mc2-compare has left to Megatron": "all" if state.enabled and not state.overlaps else 0,
        "fused calls whose matmul found no memory to run alone": untimed,
    }
    share, whole = exposed_ms / sheet.ms, "step" if sheet.steps else "block"
    amount = f"{exposed_ms / max(sheet.steps, 1):.3f} ms, or {share:.1%} of the {whole}"
    if omitted := " and of ".join(f"{what} ({count})" for what, count in omissions.items() if count):
        return f"Exposed transfer: at least {amount}. This is no bound: mc2 cannot time the transfers of {omitted}."
    gain = 1 / max(1 - share, 1e-3)
    return f"Exposed transfer: {amount}. Hiding all of it would make the {whole} at most {gain:.2f} times as fast."

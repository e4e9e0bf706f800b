"""Reading torch's flight recorder, which knows how far the device has come. A fused operator is not in it."""

import contextlib
import json
import sys
from typing import Any, NamedTuple

# Each backend has its own. They exist only in a build with that backend, and gloo's only in newer releases of torch.
_DUMPS = (("torch_npu", "_dump_hccl_trace_json"), ("torch", "_dump_nccl_trace_json"), ("torch", "_dump_fr_trace_json"))


class Collective(NamedTuple):
    issued: float  # as time.time() gives it
    name: str


def oldest_unfinished() -> Collective | None:
    """None if there is none, or if the recorder is off."""
    unfinished: list[Collective] = []
    for package, name in _DUMPS:
        # A failed device can refuse to answer, and no error here may hide the one that is being reported.
        with contextlib.suppress(Exception):
            dump = getattr(sys.modules[package]._C._distributed_c10d, name)
            entries = json.loads(dump(includeCollectives=True, onlyActive=True))["entries"]
            # gloo never says "completed", and a watchdog retires an entry only some time after that.
            unfinished += [_collective(e) for e in entries if not e["retired"] and e["state"] != "completed"]
    return min(unfinished, default=None)


def _collective(entry: dict[str, Any]) -> Collective:
    number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
    group, purpose = entry["process_group"]
    group += f" ({purpose})" if purpose not in ("", "undefined") else ""
    return Collective(entry["time_created_ns"] / 1e9, f"{entry['profiling_name']} number {number} of group {group}")

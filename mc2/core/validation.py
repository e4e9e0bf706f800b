"""Whether settings that are each valid also take effect together. Every way of turning mc2 on asks here."""

from mc2.core.arguments import USE_FLAG, flag_of
from mc2.core.config import Settings
from mc2.core.errors import Mc2ValueError
from mc2.core.log import warn_once

# A job that lacked the second would train another model than was asked for, or write no file.
_NEEDS = {
    **dict.fromkeys(("lora_alpha", "lora_dropout", "lora_targets", "lora_save", "lora_checkpoints"), "lora_rank"),
    "quantize": "lora_rank",
    "profile_steps": "profile",
}
_OF_THE_MODEL = ("lora_", "quantize", "hf_model", "grouped_experts")  # these work without --use-mc2


def validate(settings: Settings, use_mc2: bool) -> None:
    """Raise if a setting would have no effect. If that changes only the speed, warn, so that a job can be compared."""
    given = settings.changed
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise Mc2ValueError(f"{flag_of(name)} does nothing alone. Add {flag_of(needed)}, or drop it.")
    if not use_mc2:
        if settings.precision == "fp8":
            raise Mc2ValueError(f"--mc2-precision fp8 works through mc2's linears. Add {USE_FLAG}.")
        if given:
            idle = ", ".join(flag_of(name) for name in given if not name.startswith(_OF_THE_MODEL))
            lost = f", so {idle} will do nothing in Megatron's layers" if idle else ""
            warn_once(f"nothing is fused, because the --mc2-* flags came without {USE_FLAG}{lost}. Add {USE_FLAG}.")
    for name, winner in _overruled(settings).items():
        if name in given:
            warn_once(f"{flag_of(name)} does nothing beside {flag_of(winner)} {getattr(settings, winner)}. Drop one.")


def _overruled(settings: Settings) -> dict[str, str]:
    """Each setting that another would win over, and that other."""
    forced = [name for name in settings.changed if name in ("backend", "schedule", "chunks")]
    winners = {"tune": forced[0]} if forced else {}
    if settings.backend == "reference":
        return winners | dict.fromkeys(("schedule", "chunks"), "backend")
    return winners | ({"chunks": "schedule"} if settings.schedule == "serial" and settings.chunks != 1 else {})

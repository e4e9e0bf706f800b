"""Resuming a LoRA job from a release that skipped grouped experts.

Its checkpoint has no adapters for them, and its optimizer no state. So this job must build the same model.
"""

from typing import Any

from mc2.core.config import current_settings, turbo_config
from mc2.core.log import say_once
from mc2.lora.ranks import from_all


def follow_checkpoint(context: Any) -> None:
    """Before the model is built. ``context`` is Megatron-LM's ``checkpointing_context``, if there is one."""
    from megatron.training import checkpointing, get_args

    job, given = get_args(), {} if context is None else {"checkpointing_context": context}
    folder = next(filter(checkpointing.checkpoint_exists, (job.load, job.pretrained_checkpoint)), None)
    if folder and getattr(job, "moe_grouped_gemm", False) and current_settings().grouped_experts:
        state, path, *_ = checkpointing._load_base_checkpoint(folder, job, rank0=True, **given)
        if any(from_all(_skipped_experts(state, path))):
            turbo_config.update(grouped_experts=False)
            job.mc2_skips_grouped_experts = True  # Megatron keeps its arguments in the next checkpoints
            say_once(f"{path} is from a job that skipped grouped experts, so this job skips them too.")


def _skipped_experts(state: dict[str, Any], path: str) -> bool:
    from megatron.core import dist_checkpointing

    stored = state.get("args")
    # Every release that adapts grouped experts records the alpha. Without experts, its job chose other targets.
    if not getattr(stored, "mc2_skips_grouped_experts", not hasattr(stored, "mc2_trained_alpha")):
        return False
    if dist_checkpointing.check_is_distributed_checkpoint(path):
        keys = list(dist_checkpointing.load_tensors_metadata(path))
    else:
        keys = [key for name, chunk in state.items() if "model" in name and isinstance(chunk, dict) for key in chunk]
    factors = [key for key in keys if ".lora_" in key]
    return bool(factors) and not any(".experts." in key for key in factors)

"""Writing a whole Hugging Face model with an adapter folded in, one file of the base at a time."""

import shutil
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from mc2.hf import folders
from mc2.hf.checkpoint import INDEX, SINGLE, Checkpoint
from mc2.hf.trained import Trained

KIND = "merged model"
_COPIED = (
    *("generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("tekken.json", "chat_template.*", "LICENSE*", "NOTICE*"),
)


def write(trained: Trained, checkpoint: Checkpoint, folder: Path) -> None:
    base, places = checkpoint.repository.fetch(*_COPIED), checkpoint.places
    copied = ["config.json", *sorted(file.name for name in _COPIED for file in base.glob(name) if file.is_file())]
    copied += [] if checkpoint.files == [SINGLE] else [INDEX]
    changed = sorted({*trained.tensors, *(f"{module}.weight" for module in trained.factors)})
    sizes = {file: (base / file).stat().st_size for file in checkpoint.files}
    with (
        folders.writing(folder, KIND, [*copied, *checkpoint.files]) as drafts,
        tqdm(desc="merging", total=sum(sizes.values()), unit="B", unit_scale=True) as progress,
    ):
        for name in copied:
            shutil.copyfile(base / name, drafts[name])
        for file, size in sizes.items():
            tensors = safetensors.torch.load_file(base / file)  # mapped privately: the file itself cannot change
            keys = [key for key in changed if places[key].file == file]
            for key in keys:
                place = places[key]
                _change(tensors[place.name][place.expert][place.first_row :], key, trained)
                progress.update(size // (2 * len(keys)))
            is_tied = checkpoint.architecture.gpt["share_embeddings_and_output_weights"]
            if is_tied and "lm_head.weight" in tensors and "model.embed_tokens.weight" in trained.tensors:
                tensors["lm_head.weight"].copy_(trained.tensors["model.embed_tokens.weight"])
            folders.save_tensors(tensors, drafts, file, {})
            progress.update(size - size // (2 * len(keys) or 1) * len(keys))
            del tensors


def _change(rows: Tensor, key: str, trained: Trained) -> None:
    """In place, and rounded once. In a stack of experts, ``rows`` goes on beyond the tensor's own."""
    pair = trained.factors.get(key.removesuffix(".weight"))
    rows = rows[: len(pair[1] if pair else trained.tensors[key])]
    dtype = torch.promote_types(rows.dtype, torch.float32)
    new = trained.tensors.get(key, rows).to(dtype)
    if pair:
        new = new.addmm(pair[1].to(dtype), pair[0].to(dtype), alpha=trained.options.scale)
    if not rows.copy_(new).isfinite().all():
        raise ValueError(f"{key} overflows {rows.dtype} once the adapter is merged. Export it without --merge.")

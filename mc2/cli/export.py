"""``mc2 export``: an adapter as a peft one, or merged into its base. It needs one process, and no Megatron."""

import argparse
import sys
from pathlib import Path

from mc2.core.files import user_path
from mc2.hf import folders, from_peft, merging, to_peft, trained
from mc2.hf.checkpoint import Checkpoint, require
from mc2.lora import adapter_file


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mc2 export", description="Turn an mc2 adapter into a peft one, or merge it into its Hugging Face model."
    )
    parser.add_argument("adapter", type=user_path, help="a file or folder from mc2.lora.save, or a peft folder")
    parser.add_argument("--base", required=True, metavar="NAME", help="the base model: a name on the Hub, or a folder")
    parser.add_argument("--to", required=True, type=user_path, metavar="FOLDER", help="new, empty or an earlier export")
    parser.add_argument("--merge", action="store_true", help="write a whole model, in the base's dtype")
    parser.add_argument("--no-check-base", action="store_true", help="accept other base weights of the same shapes")
    args = parser.parse_args(argv)
    try:
        _export(args.adapter, args.base, args.to, args.merge, not args.no_check_base)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        message = str(error).removeprefix("mc2: ").replace("check_base=False", "--no-check-base")
        print(f"mc2 export: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mc2 export: interrupted.", file=sys.stderr)
        return 130
    return 0


def _export(adapter: Path, base: str, folder: Path, merge: bool, check_base: bool) -> None:
    writer = merging if merge else to_peft
    require("transformers", *[] if merge else ["peft"])
    folders.check_target(folder, writer.KIND, ())
    if folder.resolve() in (adapter.resolve(), user_path(base).resolve()):
        raise ValueError(f"{folder} is also read from. Name another folder with --to.")
    print(f"reading {adapter}", file=sys.stderr)
    contents = None if (adapter / to_peft.CONFIG).exists() else adapter_file.read(adapter_file.locate(adapter))
    print(f"checking it against {base}", file=sys.stderr)
    checkpoint = Checkpoint(base)
    options, tensors = contents or from_peft.read(adapter, checkpoint)
    unfused = trained.unfused(options, tensors, checkpoint)
    if check_base:
        trained.check_base(options, tensors, checkpoint, adapter)
    writer.write(unfused, checkpoint, folder)
    print(f"wrote a {writer.KIND} to {folder}")

"""A user's text or chat file as tokens, and a Megatron model's loss on them, for the Hugging Face examples."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor

_FORMS = (
    '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]} or {"text": "..."}'
)


class Sequence(NamedTuple):
    tokens: list[int]
    is_learnt: list[bool]  # in a chat, only the assistant's tokens are


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", "--text", type=path, help="UTF-8 text, or chat JSONL (default: Python's reference)")


def split(args: argparse.Namespace) -> tuple[list[Sequence], list[Sequence]]:
    """The sequences to train on, and those held out."""
    from transformers import AutoTokenizer

    sequences = read(args.data, AutoTokenizer.from_pretrained(args.model, trust_remote_code=False), args.seq_length)
    if len(sequences) < 2:
        raise ValueError(f"{args.data} is too short to hold anything out. Give more of it, or lower --seq-length.")
    held_out = max(1, min(args.held_out, len(sequences) // 4))
    return sequences[:-held_out], sequences[-held_out:]


def read(file: Path | None, tokenizer: Any, length: int) -> list[Sequence]:
    """Sequences that predict at most ``length`` tokens. A text is cut into them, and a longer chat is cut off."""
    if file is None:
        from pydoc_data.topics import topics

        return _pieces("\n".join(topics.values()), tokenizer, length)
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"Cannot read {file}: {error}. Name a file that is saved as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{file} holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    if file.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not re.match(r'[\s\[]*\{\s*"', text):
        return _pieces(text, tokenizer, length)
    sequences = []
    for line, record in _records(text, file):
        try:
            sequences += _of_record(record, tokenizer, length)
        except (ValueError, TemplateError) as error:
            raise ValueError(f"{file}, line {line}: {error}") from error
    return _cut_off(sequences, length, file)


def _cut_off(sequences: list[Sequence], length: int, file: Path) -> list[Sequence]:
    kept = [Sequence(x.tokens[: length + 1], x.is_learnt[: length + 1]) for x in sequences]
    kept = [x for x in kept if any(x.is_learnt[1:])]
    if longer := [len(x.tokens) - 1 for x in sequences if len(x.tokens) - 1 > length]:
        message = (
            f"{file}: {len(longer)} of {len(sequences)} chats are cut off at {length} tokens, and "
            f"{len(sequences) - len(kept)} of those are left out, since no answer is left. "
            f"--seq-length {max(longer)} fits them all."
        )
        if len(kept) < 2:
            raise ValueError(message)
        if os.environ.get("RANK", "0") == "0":
            print(message, file=sys.stderr)
    return kept


def _records(text: str, file: Path) -> Iterator[tuple[int, Any]]:
    """JSON values with the line that each starts on. They may be indented, or be one array."""
    decoder, token, end, line = json.JSONDecoder(), re.compile(r"[^\s,\[\]\ufeff]"), 0, 1
    while found := token.search(text, end):
        line += text.count("\n", end, found.start())
        try:
            record, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{file}, line {error.lineno}: not JSON ({error.msg}). A line is {_FORMS}") from error
        yield line, record
        line += text.count("\n", found.start(), end)


def _of_record(record: Any, tokenizer: Any, length: int) -> list[Sequence]:
    record = record if isinstance(record, dict) else {}
    if record.get("messages") is None and isinstance(record.get("text"), str):
        return _pieces(record["text"] + (tokenizer.eos_token or ""), tokenizer, length)
    if not isinstance(messages := record.get("messages"), list):
        raise ValueError(f"expected {_FORMS}")
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise ValueError(f'each message needs a "content" that is a string, as in {_FORMS}')
        if message.get("role") not in ("system", "user", "assistant", "tool"):
            raise ValueError(f"a role is system, user, assistant or tool, not {message.get('role')!r}.")
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError("the chat has no answer by the assistant, so there is nothing to learn from it.")
    if not tokenizer.chat_template:
        raise ValueError("the model's tokenizer has no chat template. Give plain text, or an instruction-tuned model.")
    chat = _chat(messages, tokenizer)
    if not any(chat.is_learnt[1:]):
        raise ValueError("the model's chat template shows no answer after its prompt, so there is nothing to learn.")
    return [chat]


def _chat(messages: list[dict[str, str]], tokenizer: Any) -> Sequence:
    def rendered(count: int, **options: bool) -> str:
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, **options)

    text, answers = rendered(len(messages)), []
    for i, message in enumerate(messages[1:], start=1):
        # Some templates rewrite earlier turns. Such an answer is not learnt, since its prompt is not in the text.
        if message["role"] == "assistant" and text.startswith(prompt := rendered(i, add_generation_prompt=True)):
            stop = text.find(tokenizer.eos_token or "\0", len(prompt))
            answers.append((len(prompt), min(len(rendered(i + 1)), stop + 1 if stop >= 0 else len(text))))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    is_learnt = [any(low < end and start < high for low, high in answers) for start, end in encoded.offset_mapping]
    return Sequence(encoded.input_ids, is_learnt)


def _pieces(text: str, tokenizer: Any, length: int) -> list[Sequence]:
    tokens = tokenizer(text, verbose=False).input_ids
    pieces = [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
    return [Sequence(piece, [True] * len(piece)) for piece in pieces]


def summed_loss(model: Any, batch: list[Sequence]) -> Tensor:
    size = model.config.tensor_model_parallel_size
    length = -(-max(len(x.tokens) - 1 for x in batch) // size) * size  # sequence parallelism splits it evenly
    tokens, is_learnt = (
        torch.tensor([row + [0] * (length + 1 - len(row)) for row in rows], device=torch.cuda.current_device())
        for rows in zip(*batch, strict=True)
    )
    positions = torch.arange(length, device=tokens.device)
    # The padding comes last, so a causal model needs no mask.
    losses = model(tokens[:, :-1], positions.expand(len(batch), -1), None, labels=tokens[:, 1:])
    return (losses * is_learnt[:, 1:]).sum()


def count(batch: list[Sequence]) -> int:
    """Of the tokens in the loss."""
    return sum(sum(x.is_learnt[1:]) for x in batch)


@torch.no_grad()
def mean_loss(model: Any, sequences: list[Sequence]) -> float:
    model.eval()
    size = max(1, 1024 // max(len(x.tokens) - 1 for x in sequences))
    total = sum(summed_loss(model, sequences[i : i + size]).item() for i in range(0, len(sequences), size))
    model.train()
    return total / count(sequences)

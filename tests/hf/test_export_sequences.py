"""Whatever a user does in whatever order, no file of theirs changes, and what is written is the trained model."""

import os
import random
import shutil
from collections import Counter

import pytest
import torch

import mc2
from mc2.cli import main
from tests.support import hf_models, models
from tests.support.pool import on_ranks

pytestmark = [hf_models.needs_hf, pytest.mark.megatron]
ACTIONS = {"train": 3, "merge": 0.4, "save": 2, "save_adapter": 3, "export": 8, "edit": 1, "link": 1, "delete": 1.5}


class User:
    def __init__(self, root, seed):
        self.root, self.random, self.outcomes = root, random.Random(seed), Counter()
        torch.manual_seed(seed)
        self.bases = [hf_models.write(root / "base", "llama", num_hidden_layers=1), root / "sharded"]
        hf_models.theirs(self.bases[0]).save_pretrained(self.bases[1], max_shard_size="20KB")
        self.folders = [root / name for name in "abcde"]
        self.written = set()  # the contents of the files that mc2 wrote
        self.saved = {}  # for each folder, the logits of the model that was last saved in it
        self.start(mc2.hf.load(self.bases[0]).eval())

    def start(self, model):
        self.model = mc2.lora.inject(model, rank=2, targets=self.random.choice(["linear_qkv", "linear_fc2", None]))
        model.decoder.final_layernorm.weight.requires_grad_(self.random.random() < 0.3)
        self.train()

    @torch.no_grad()
    def train(self):
        for parameter in self.model.parameters():
            parameter += torch.randn_like(parameter) / 30 * parameter.requires_grad

    def merge(self):
        self.start(mc2.lora.merge(self.model))
        self.outcomes["merge"] += 1

    def save(self):
        folder = self.random.choice(self.folders)
        if self.attempt("save", lambda: mc2.lora.save(self.model, folder), folder):
            self.saved[folder] = self.logits()

    def save_adapter(self):
        folder = self.random.choice(self.folders + self.bases[:1])
        if self.attempt("save_adapter", lambda: mc2.hf.save_adapter(self.model, folder), folder):
            self.saved[folder] = self.logits()
            self.assert_logits(self.saved[folder], self.bases[0], folder)
        elif self.random.random() < 0.5:
            self.start(mc2.hf.load(self.bases[0]).eval())

    def export(self):
        if not self.saved:
            return self.save()
        source, folder = self.random.choice(list(self.saved)), self.random.choice(self.folders + self.bases[:1])
        base = self.random.choice(self.bases * 3 + [x for x in self.folders if (x / "config.json").exists()])
        merge = ["--merge"] * (self.random.random() < 0.6)
        arguments = ["export", str(source), "--base", str(base), "--to", str(folder), *merge]
        if self.attempt("export", lambda: main(arguments), folder):
            self.assert_logits(self.saved[source], *([folder] if merge else [base, folder]))
            if merge:
                own, bases, found = (
                    {x.name: x.read_bytes() for x in y.glob("tokenizer*")} for y in (source, base, folder)
                )
                assert found == (own or bases)
            else:
                self.saved[folder] = self.saved[source]

    def edit(self):
        """In place, with the libraries that users have."""
        folder = self.random.choice(self.folders)
        if any(file.is_symlink() or file.stat().st_nlink > 1 for file in folder.glob("*")) or self.is_linked(folder):
            return  # the user would change another folder too
        self.saved.pop(folder, None)
        if (folder / "adapter_config.json").exists():
            hf_models.peft_adapter(self.bases[0], folder, target_modules=["o_proj"])
        elif (folder / "config.json").exists():
            model = hf_models.theirs(folder)
            model.model.layers[0].input_layernorm.weight.data += 1
            model.save_pretrained(folder, max_shard_size=self.random.choice(["20KB", "1GB"]))

    def link(self):
        source, folder = self.random.choice(self.folders + self.bases), self.random.choice(self.folders)
        if source.exists() and not folder.exists():
            self.saved.pop(source, None)  # a write through the link may rightly change it
            shutil.copytree(source, folder, copy_function=self.random.choice([os.link, os.symlink]))

    def delete(self):
        if not self.is_linked(folder := self.random.choice(self.folders)):
            shutil.rmtree(folder, ignore_errors=True)
            self.saved.pop(folder, None)

    def is_linked(self, folder):
        return any(file.is_symlink() and file.readlink().parent == folder for file in self.root.glob("*/*"))

    def attempt(self, name, call, folder):
        before = self.files()
        try:
            worked = not call()
        except ValueError:
            worked = False
        after = self.files()
        for file in before.keys() | after.keys():
            if before.get(file) != after.get(file):
                assert worked and (file not in before or before[file] in self.written), file
                # Only mc2.lora.save follows a link, to an adapter that it wrote.
                assert file.parent == folder or file.name == "adapter.safetensors", file
                if file.parent != folder:
                    self.saved.pop(file.parent, None)
                self.written.add(after.get(file))
        assert not list(self.root.glob("*/.*"))
        self.outcomes[name, worked] += 1
        return worked

    def files(self):
        return {file: file.read_bytes() for file in self.root.glob("*/*") if file.exists()}

    def logits(self):
        return hf_models.our_logits(self.model)

    def assert_logits(self, expected, *folders):
        torch.testing.assert_close(torch.tensor(hf_models.their_logits(*folders)), expected, atol=1e-4, rtol=0)


@on_ranks(1)
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 14), marks=pytest.mark.slow)], ids=["a few", "many"])
def test_seeded_sequences_lose_nothing_and_give_the_trained_model(seeds, tmp_path):
    models.start(tp=1)
    outcomes = Counter()
    for seed in seeds:
        user = User(tmp_path / str(seed), seed)
        for action in user.random.choices(list(ACTIONS), ACTIONS.values(), k=70):
            getattr(user, action)()
        outcomes += user.outcomes
    assert outcomes["merge"] and min(outcomes[x, y] for x in ("export", "save_adapter") for y in (True, False)) >= 3

"""Settings, their flags and their table in the docs."""

import argparse
import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import mc2
from mc2.core.arguments import flag_of
from mc2.core.config import Settings, current_settings
from mc2.core.log import logger
from tests.support.commands import ROOT
from tests.support.pool import on_ranks


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("backend", "npu", "one of auto, ascend, pipelined, reference, not 'npu'"),
        ("backend", None, "one of"),
        ("chunks", 0, "1 or more"),
        ("chunks", True, "whole number"),
        ("chunks", 2.0, "whole number"),
        ("check", -1, "0 or more"),
        ("all_gather_recomputation", "false", "True or False"),
        ("tune", "", "a path"),
        ("chunk", 2, "no setting 'chunk'. Its settings are: backend"),
    ],
)
def test_a_bad_setting_changes_nothing(name, value, message):
    before = repr(mc2.turbo_config)
    with pytest.raises(ValueError, match=message):
        setattr(mc2.turbo_config, name, value)
    with pytest.raises(ValueError, match=message):
        mc2.enable(schedule="direct", **{name: value})
    assert repr(mc2.turbo_config) == before


def test_override_nests_and_restores_after_an_error():
    with mc2.turbo_config.override(chunks=2):
        with pytest.raises(KeyError), mc2.turbo_config.override(backend="reference"):
            assert (mc2.turbo_config.backend, mc2.turbo_config.chunks) == ("reference", 2)
            raise KeyError
        assert (mc2.turbo_config.backend, mc2.turbo_config.chunks) == ("auto", 2)
    assert mc2.turbo_config.chunks is None


def test_overrides_in_two_threads_may_end_in_any_order():
    config = mc2.turbo_config
    first, second = config.override(chunks=2, backend="reference"), config.override(chunks=3)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        assert other.submit(lambda: config.backend).result() == "reference"  # as autograd's threads must
        other.submit(second.__enter__).result()
        other.submit(config.update, profile_steps=9).result()
        config.check = 5  # in neither block, so it lasts
        one.submit(first.__exit__, None, None, None).result()
        assert (config.backend, config.chunks, config.profile_steps) == ("auto", 3, 9)
        other.submit(second.__exit__, None, None, None).result()
    assert Settings(**json.loads(config._as_text)) == current_settings() == Settings(check=5)


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("profile", "notes.txt", "notes.txt is not a folder"),
        ("profile", "fifo", "fifo is not a folder"),
        ("tune", "fifo", "fifo is a pipe"),
        ("tune", "", "is a folder"),
        ("tune", "notes.txt/plans.json", "notes.txt is not a folder"),
    ],
)
def test_an_output_path_is_refused_when_it_is_set(name, path, message, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes.txt").touch()
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ValueError, match=f"{name} cannot be '~/{path}'.*{message}"):
        mc2.enable(**{name: f"~/{path}"})
    assert current_settings() == Settings()
    mc2.turbo_config.update(**{name: "~/new/place"})
    assert not (tmp_path / "new").exists()


def test_a_read_only_place_is_refused_only_where_it_must_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *args: False)  # root may write anywhere
    mc2.turbo_config.tune = tmp_path / "plans.json"
    with pytest.raises(ValueError, match="read-only"):
        mc2.turbo_config.profile = tmp_path / "traces"


@on_ranks(1)
@pytest.mark.parametrize(
    ("flags", "job", "enabled", "warning"),
    [
        ([], {}, False, "Add --use-mc2"),
        (["--use-mc2"], {"tensor_model_parallel_size": 2, "sequence_parallel": True}, True, None),
        (["--use-mc2"], {"tensor_model_parallel_size": 1, "sequence_parallel": False}, True, "--tensor-model-parallel"),
        (["--use-mc2"], {"tensor_model_parallel_size": 2, "sequence_parallel": False}, True, "--sequence-parallel"),
    ],
)
def test_initializing_from_arguments(flags, job, enabled, warning):
    from megatron.core.tensor_parallel import RowParallelLinear

    stock = RowParallelLinear.forward
    mc2.turbo_config.chunks = 7
    words = [*flags, "--mc2-backend", "pipelined", "--no-mc2-all-gather-recomputation"]
    with mock.patch.object(logger, "handle") as warn:
        mc2.initialize_cfg_from_args(
            mc2.add_arguments(argparse.ArgumentParser()).parse_args(words, argparse.Namespace(**job))
        )
    settings = mc2.turbo_config
    assert (settings.backend, settings.all_gather_recomputation, settings.chunks) == ("pipelined", False, 7)
    assert (RowParallelLinear.forward is not stock) == enabled
    assert warning in warn.call_args.args[0].getMessage() if warning else not warn.called


def test_the_docs_table_follows_the_settings():
    page = (ROOT / "docs" / "training.md").read_text()
    for field in dataclasses.fields(Settings):
        default = "unset" if field.default is None else f"`{field.default}`"
        row = (
            f"| `{flag_of(field.name)}` | {field.metadata['kind'].expects} | {default} | {field.metadata['meaning']} |"
        )
        assert row in page

"""mc2.hf.load against transformers, which runs once in pytest's own process."""

import pytest

import mc2
from tests.support import hf_models, models
from tests.support.pool import run_on

pytestmark = [hf_models.needs_hf, pytest.mark.megatron]


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folders = [hf_models.write(tmp_path_factory.mktemp(family), family) for family in hf_models.FAMILIES]
    return {folder: hf_models.their_logits(folder) for folder in folders}


def logits_match(cases, layouts):
    mc2.enable()
    for layout in layouts:
        models.start(**layout)
        for folder, expected in cases.items():
            if "ep" not in layout or folder.name.startswith(("mixtral", "qwen3_moe")):
                hf_models.assert_logits(mc2.hf.load(folder), expected)


LAYOUTS = {
    2: [{"tp": 1}, {"tp": 2}, {"tp": 1, "pp": 2}, {"tp": 1, "ep": 2}],
    4: [{"tp": 4}, {"tp": 2, "pp": 2, "ep": 2}],
}


@pytest.mark.parametrize("world", LAYOUTS)
def test_every_family_has_transformers_logits_in_every_layout(world, families):
    run_on(world, logits_match, cases=families, layouts=LAYOUTS[world])

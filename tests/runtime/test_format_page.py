"""What docs/format.md says of codecs, kinds and names is what the code does."""

import re
from pathlib import Path

import numpy as np
import pytest

from tensorkeep import open_checkpoint
from tests.support.internals import _BUILT_IN, CODECS, runtime_named

PAGE = (Path(__file__).parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
HEAVY = ("tensorflow", "keras")


def codecs_in_the_table():
    table = PAGE.partition("### Built-in codecs")[2].partition("\n#")[0]
    first_cells = re.findall(r"^\|(.*?)\|", table, re.MULTILINE)
    return set(re.findall(r"`(.*?)`", "".join(first_cells)))


def test_every_standard_codec_is_listed():
    assert {codec.name for codec in CODECS} <= codecs_in_the_table()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.interop] * (n in HEAVY)) for n in _BUILT_IN]
)
def test_every_runtime_is_listed_with_its_codecs(name):
    assert f"`{name}`" in PAGE.partition("`kind` is")[2].partition("\n\n")[0]
    assert {codec.name for codec in runtime_named(name).codecs} <= codecs_in_the_table()


X = np.zeros(1)


@pytest.mark.parametrize(
    ("state", "names"),
    [
        (X, [""]),
        ({"a": [X], "a/0": X, 7: X}, ["a/0", "a/0~2", "7"]),
        ({0: X, "0": X, "0~2": X}, ["0", "0~3", "0~2"]),
        ({None: X, ("a", 1): X, 1j: X}, ["None", "('a', 1)", "(0.0, 1.0)"]),
        ({"\udcff": X, 1 << 20_000: X}, ["\\udcff", "..."]),
        ({"k" * 1025: [X], "l" * 1025: X}, ["k" * 1024 + ".../0", "l" * 1025]),
    ],
    ids=["root", "joined", "repeated", "other keys", "unprintable", "long"],
)
def test_names_follow_the_rules(saved, state, names):
    with open_checkpoint(saved(state)) as checkpoint:
        assert list(checkpoint) == names

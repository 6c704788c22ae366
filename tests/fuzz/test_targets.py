"""A seeded slice of `make fuzz`, without its guidance by coverage."""

import random
import re
from types import SimpleNamespace

import pytest

from tensorkeep import CorruptCheckpointError
from tests.fuzz.choices import Choices
from tests.fuzz.targets import TARGETS
from tests.support.internals import Index, Planner, Scope, disk, index_format

RUNS = 80
EMPTY_INDEX = index_format.Encoder().encode(Index())
HEAVY = ("chains", "disk_records", "orbax", "trainer_position", "trainer_state")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.interop] * (name in HEAVY)) for name in TARGETS],
)
def test_spoilt_input_is_taken_or_refused_as_documented(name, request):
    target, inputs = TARGETS[name], random.Random(name)
    # What it imports must not count as allocated. Some of a pickle's names ask for PyTorch.
    target(Choices(b""))
    if name in ("dcp", "torch_archive", "torch_sequence"):
        import torch  # noqa: F401
    request.getfixturevalue("traced")
    taken = [target(Choices(inputs.randbytes(96))) for _ in range(RUNS)]
    assert 0 < sum(taken) < RUNS, "The target no longer reaches both sides of its parser"


@pytest.mark.parametrize("name", ["native", "single_file", "bundle", "numpy_archive"])
def test_spoilt_input_gets_past_the_checksums(name, monkeypatch):
    problems, init = [], CorruptCheckpointError.__init__

    def note(error, uri, problem, *tensors):
        problems.append(re.sub(r"\d|'.*?'|\(.*", "", problem))
        init(error, uri, problem, *tensors)

    monkeypatch.setattr(CorruptCheckpointError, "__init__", note)
    inputs, kinds = random.Random(name), []
    for _ in range(RUNS):
        problems.clear()
        TARGETS[name](Choices(inputs.randbytes(96)))
        kinds += problems[:1]
    assert sum("checksum" in kind for kind in kinds) < len(kinds) / 4
    assert len(set(kinds)) >= 7


@pytest.mark.parametrize(
    ("name", "owner", "method", "fault"),
    [
        ("safetensors", Planner, "add", lambda *args: None),
        ("run_index", index_format.Encoder, "encode", lambda self, index: EMPTY_INDEX),
        ("selection", Scope, "apply", lambda self, tree: SimpleNamespace(tree=tree)),
        ("disk_blocks", disk.DiskFile, "read", lambda self, offset, out: len(out)),
    ],
    ids=["skipped bytes", "lost steps", "ignored pattern", "unread block"],
)
def test_a_wrong_result_is_noticed(name, owner, method, fault, monkeypatch):
    TARGETS[name](Choices(b""))  # It makes its samples while all is well.
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(AssertionError):
        TARGETS[name](Choices(b""))

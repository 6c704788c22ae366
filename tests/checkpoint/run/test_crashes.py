"""A manager that dies, or loses a reply, at each of its storage calls in turn."""

import warnings

import pytest

import tensorkeep
from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, SimulatedCrash
from tests.support.internals import collect, locate
from tests.support.runs import (
    damage,
    files_in,
    filled,
    state_at,
    through,
    unused_files,
    whole_steps,
)
from tests.support.stores import read_tree, write_tree
from tests.support.trees import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*was never closed")


def crashes(root, work):
    """Yields after each crash of `work`, and then puts the run back as it was."""
    faults, start = Faults(), read_tree(root)
    uri = through(faults, root)
    count = 0
    for count, where in enumerate(faults.crash_everywhere(lambda: work(uri))):  # noqa: B007
        yield where
        fs.rmtree(root)
        write_tree(root, start)
    assert count > 10


@pytest.mark.parametrize(
    ("backend", "incremental"),
    [("memory", False), ("memory", True), pytest.param("local", True, marks=pytest.mark.interop)],
)
def test_a_crash_keeps_a_whole_step_and_the_next_save_tidies_up(request, backend, incremental):
    root = request.getfixturevalue(f"{backend}_root")
    options = {"keep_last": 1, "incremental": incremental}
    filled(through(Faults(), root), [1], **options)
    for where in crashes(root, lambda uri: filled(uri, [4], **options)):
        [latest] = whole_steps(root)
        again = 4 if latest == 1 else 5
        filled(root, [again], **options)
        assert_same(tensorkeep.load(f"{root}/step_{again}"), state_at(again), where)
        assert whole_steps(root) == [again], where
        # A half-written index or manifest does not say whose it is, so it has to grow old first.
        assert all(n.endswith((".run", ".manifest")) for n in unused_files(root)), where
        assert not unused_files(root) & files_in(root), where
        collect(locate(root), min_age=0)
        assert not unused_files(root), where


def test_a_crash_in_the_first_save_leaves_a_first_run(memory_root):
    fs.write_bytes(f"{memory_root}/notes.txt", b"mine")
    for where in crashes(memory_root, lambda uri: filled(uri, [1])):
        restored = CheckpointManager(memory_root).restore()
        assert whole_steps(memory_root) == ([1] if restored else []), where
        if restored is None:
            assert filled(memory_root, [1]).steps() == [1]
        assert unused_files(memory_root) == {"notes.txt"}, where


def test_a_crash_in_a_rewind_deletes_nothing_before_the_commit(memory_root):
    filled(memory_root, [1, 2, 3], incremental=True)

    def rewind(uri):
        CheckpointManager(uri, incremental=True).save(2, state_at(2, 1), rewind=True)

    for where in crashes(memory_root, rewind):
        collect(locate(memory_root), min_age=0)
        steps = whole_steps(memory_root)
        is_new = tensorkeep.load(f"{memory_root}/step_2")["author"] == 1
        assert steps == [1, 2, 3] or (steps == [1, 2] and is_new), where


def test_a_step_that_is_deleted_under_a_killed_rewind_does_not_stay_as_a_backup(memory_root):
    """The rewind's claim keeps its manifest for a while, and the next save's claim its shards."""
    filled(memory_root, [1, 4], incremental=True)
    killing, deleting = Faults(), Faults()
    shard = {"slot": ["write_file", "commit"], "path": "*.safetensors", "nth": 1}
    killing.before(killing.crash, **shard)
    with pytest.raises(SimulatedCrash):
        CheckpointManager(through(killing, memory_root)).save(4, state_at(4, 1), rewind=True)
    deleting.before(lambda call: CheckpointManager(memory_root).delete(4), **shard)

    filled(through(deleting, memory_root), [8], incremental=True)

    assert whole_steps(memory_root) == [1, 8]
    assert not unused_files(memory_root)


def test_a_recovered_step_frees_what_its_claim_borrowed_and_did_not_use(memory_root):
    filled(through(Faults(), memory_root), [4], incremental=True)
    faults, other = Faults(), CheckpointManager(memory_root)
    manifest = {"slot": ["write_file", "commit"], "path": "*step_8/*manifest"}
    faults.before(lambda call: other.delete(4), **manifest)
    faults.after(lambda call: other.steps(), **manifest)

    filled(through(faults, memory_root), [8], incremental=True)
    collect(locate(memory_root), min_age=0)
    assert whole_steps(memory_root) == [8]
    assert not unused_files(memory_root)


def test_a_crash_while_setting_aside_loses_no_evidence(memory_root):
    filled(memory_root, [1, 2])
    damage(memory_root, 2)
    damaged = read_tree(f"{memory_root}/step_2")

    def resume(uri):
        manager = CheckpointManager(uri)
        with warnings.catch_warnings(action="ignore"):
            step = manager.restore().step + 1
        manager.save(step, state_at(step, 1))

    for where in crashes(memory_root, resume):
        resume(memory_root)
        assert whole_steps(memory_root)[:2] == [1, 2], where
        [evidence] = fs.glob(f"{memory_root}/step_2.damaged-*")
        assert read_tree(evidence) == damaged, where


def test_a_crash_of_the_collector_harms_nothing(memory_root):
    faults = Faults()
    manager = filled(through(faults, memory_root), [1], incremental=True)
    faults.after(faults.crash, slot="commit", path="*/step_4/*")
    with pytest.raises(SimulatedCrash):
        manager.save(4, state_at(4))
    for where in crashes(memory_root, lambda uri: collect(locate(uri), min_age=0)):
        assert whole_steps(memory_root) == [1], where
        assert filled(memory_root, [4]).steps() == whole_steps(memory_root) == [1, 4], where
        collect(locate(memory_root))
        assert not unused_files(memory_root), where


@pytest.mark.parametrize("nth", range(1, 7))
def test_a_lost_reply_to_any_write_is_made_good(memory_root, nth):
    faults = Faults()
    manager = filled(through(faults, memory_root), [1], keep_last=1, incremental=True)
    lost = []
    faults.after(lost.append, slot="commit", nth=nth)
    faults.after(ConnectionError("reply lost"), slot="commit", nth=nth)
    manager.save(4, state_at(4))
    assert lost
    assert whole_steps(memory_root) == [4]
    assert not unused_files(memory_root)


@pytest.mark.filterwarnings("ignore:Unused files remain")
@pytest.mark.parametrize("deleter", ["save", "collector"])
def test_a_delete_that_arrives_late_harms_no_step_of_the_same_number(memory_root, deleter):
    faults = Faults()
    uri = faults.mount(memory_root)
    if deleter == "collector":
        faults.before(PermissionError(), slot="delete", path="*.manifest", nth=1)
        filled(uri, [1, 2], keep_last=1)
    faults.before(ConnectionError(), slot="delete", path="*.manifest", nth=1)
    if deleter == "collector":
        collect(locate(uri))
    else:
        filled(uri, [1, 2], keep_last=1)
    CheckpointManager(memory_root).save(1, state_at(1), rewind=True)
    locate(memory_root).delete_files(["step_1/tensorkeep.manifest"])
    assert whole_steps(memory_root) == [1]


def test_a_first_save_is_recovered_by_the_manager_that_wrote_the_index_last(memory_root):
    first, second = Faults(), Faults()
    second.before(PermissionError(), slot="commit", path="*step_2/*")
    rival = CheckpointManager(through(second, memory_root))

    def fail_to_save(_):
        with pytest.raises(PermissionError):
            rival.save(2, state_at(2))

    first.before(fail_to_save, slot="commit", path="*.manifest", nth=1)
    first.after(first.crash, slot="commit", path="*.manifest")
    with pytest.raises(SimulatedCrash):
        filled(through(first, memory_root), [1])
    assert rival.steps() == [1]

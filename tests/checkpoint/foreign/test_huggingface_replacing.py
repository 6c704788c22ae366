"""An export over a model whose side files differ: killed, failed or overtaken at each write."""

import contextlib
import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults, Pause, SimulatedCrash
from tests.support.internals import WRITERS, export, plugins_memory
from tests.support.stores import read_tree, write_tree

WRITES = ("commit", "write_file")
CHANGES = (*WRITES, "delete", "delete_many")
OLD, NEW, OTHER, RETRAINED = range(4)


def files_of(version):
    text = b"%d" % (OLD if version == RETRAINED else version)
    return {"config.json": text, "templates/chat.jinja": text, "vocab.txt": b"same"}


def save(uri, version):
    state = {"w": np.full(3, version)}
    tensorkeep.save(uri, state, files=files_of(version), format="huggingface")


def version_in(uri):
    with tensorkeep.open_checkpoint(uri) as found:
        version = int(found["w"][0])
        assert dict(found.files) == files_of(version)
    return version


@pytest.fixture(params=["generations", "etags"])
def any_versions(request, monkeypatch):
    """With ETags, as on S3, a file that gets its old bytes back gets its old version back too."""

    def publish(path, data):
        plugins_memory._files[path] = data, fs.Stat(len(data), hashlib.sha256(data).digest())

    if request.param == "etags":
        monkeypatch.setattr(plugins_memory, "_publish", publish)


@pytest.fixture(params=["shards", "one file", "adapter"])
def attempts(request, memory_root, monkeypatch):
    """Yields a call that saves `NEW` over `OLD`, and meets `action` at each later change."""
    # These are the writers of `save_pretrained`, which takes seconds to import its libraries.
    write = partial(export.write, may_replace=True)
    is_adapter = request.param == "adapter"
    monkeypatch.setitem(WRITERS, "huggingface", export.write_adapter if is_adapter else write)
    faults = Faults()
    uri = faults.mount(memory_root)

    def each(action, slot=CHANGES):
        for nth in itertools.count(1):
            with contextlib.suppress(FileNotFoundError):
                fs.rmtree(memory_root)
            if request.param == "one file":
                weights = safetensors.numpy.save({"w": np.full(3, OLD)})
                write_tree(memory_root, files_of(OLD) | {"model.safetensors": weights})
            else:
                save(memory_root, OLD)
            faults.reset()
            faults.before(action or faults.crash, slot=slot, nth=nth)
            yield partial(save, uri, NEW)
            if sum(call.slot in slot for call in faults.calls) < nth:
                return

    return each


def test_a_kill_leaves_the_old_model_or_the_new_and_the_next_export_tidies_up(
    memory_root, attempts
):
    seen = []
    for attempt in attempts(None):
        with contextlib.suppress(SimulatedCrash):
            attempt()
        seen.append(version_in(memory_root))
        save(memory_root, RETRAINED)
        assert version_in(memory_root) == RETRAINED
        assert len(read_tree(memory_root).keys() - files_of(OLD)) <= 2  # An index, and its shard.
    assert seen == sorted(seen) and set(seen) == {OLD, NEW}


def test_a_failure_leaves_the_folder_as_it_was(memory_root, attempts):
    failures = 0
    for attempt in attempts(PermissionError("denied"), WRITES):
        before = read_tree(memory_root)
        try:
            attempt()
        except PermissionError:
            failures += 1
            assert read_tree(memory_root) == before
    assert failures > 5 and version_in(memory_root) == NEW


@pytest.mark.usefixtures("any_versions")
@pytest.mark.parametrize("rival", [OTHER, RETRAINED], ids=["another config", "the old config"])
def test_an_export_that_is_overtaken_leaves_the_winner_whole(memory_root, attempts, rival):
    winners, losses = [], (FileExistsError, tensorkeep.FileChangedError)

    def overtake(call):
        with contextlib.suppress(*losses):
            save(memory_root, rival)
            winners.append(rival)

    for attempt in attempts(overtake):
        winners.clear()
        with contextlib.suppress(*losses):
            attempt()
            winners.insert(0, NEW)
        # Side files are written side by side, so each export may find one of the other's, and lose.
        assert version_in(memory_root) in (winners[-1:] or [rival])


@pytest.fixture
def may_replace(monkeypatch):
    monkeypatch.setitem(WRITERS, "huggingface", partial(export.write, may_replace=True))


@pytest.mark.parametrize("any_versions", ["etags"], indirect=True)
def test_a_loser_that_dies_after_a_late_write_leaves_no_config_that_loads(
    memory_root, may_replace, any_versions
):
    def save_with(uri, config):
        tensorkeep.save(uri, {"w": np.ones(3)}, files={"config.json": config}, format="huggingface")

    save_with(memory_root, b'"old"')
    faults = Faults()
    config = {"slot": WRITES, "path": "*/root/config.json", "nth": 1}
    faults.before(lambda call: save_with(memory_root, b'"old"'), **config)
    faults.after(faults.crash, **config)
    with pytest.raises(SimulatedCrash):
        save_with(faults.mount(memory_root), b'"new"')
    left = read_tree(memory_root)["config.json"]
    assert left.partition(b"\n")[2] == b'"old"'
    with pytest.raises(UnicodeDecodeError):
        left.decode()
    save_with(memory_root, b'"old"')
    assert read_tree(memory_root)["config.json"] == b'"old"'


def test_two_exports_to_an_empty_folder_meet_just_before_their_indexes(memory_root, may_replace):
    ours, theirs, pause, rivals = Faults(), Faults(), Pause(), []
    theirs.before(pause, slot=WRITES, path="*.index.json")

    def let_a_rival_catch_up(call):
        rivals.append(threads.submit(save, theirs.mount(memory_root), OTHER))
        stack.enter_context(pause)

    ours.before(let_a_rival_catch_up, slot=WRITES, path="*.index.json")
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        save(ours.mount(memory_root), NEW)
    assert isinstance(rivals[0].exception(), FileExistsError)
    assert version_in(memory_root) == NEW


@pytest.mark.usefixtures("any_versions", "may_replace")
@pytest.mark.parametrize("rival", [OTHER, NEW], ids=["another config", "the same config"])
@pytest.mark.parametrize("nth", [1, 2])
def test_an_export_that_is_overtaken_as_it_rolls_back_leaves_the_winner_whole(
    memory_root, rival, nth
):
    def save_with(uri, version):
        files = {"config.json": b"%d" % version}
        tensorkeep.save(uri, {"w": np.ones(3)}, files=files, format="huggingface")

    def fail(call):
        config = {"slot": WRITES, "path": "*/root/config.json", "nth": nth}
        faults.before(lambda call: save_with(memory_root, rival), **config)
        raise PermissionError("denied")

    save_with(memory_root, OLD)
    faults = Faults()
    faults.before(fail, slot=WRITES, path="*.index.json", nth=2)
    with pytest.raises(PermissionError):
        save_with(faults.mount(memory_root), NEW)
    assert read_tree(memory_root)["config.json"] == b"%d" % rival


def test_old_weights_that_are_put_back_late_do_not_hide_the_winner(memory_root, may_replace):
    weights = safetensors.numpy.save({"w": np.full(3, OLD)})
    write_tree(memory_root, files_of(OLD) | {"model.safetensors": weights})
    faults = Faults()
    faults.before(PermissionError("denied"), slot=WRITES, path="*.index.json", nth=2)
    faults.before(lambda call: save(memory_root, OTHER), slot=WRITES, path="*/model.safetensors")
    with pytest.raises(PermissionError):
        save(faults.mount(memory_root), NEW)
    assert version_in(memory_root) == OTHER


@pytest.mark.usefixtures("any_versions", "may_replace")
def test_files_that_a_rival_has_since_taken_back_are_not_relied_on(memory_root):
    save(memory_root, OLD)
    ours, theirs, pause, rivals = Faults(), Faults(), Pause(), []
    for action in (pause, PermissionError("denied")):
        theirs.before(action, slot=WRITES, path="*.index.json", nth=2)

    def let_a_rival_write_its_files(call):
        rivals.append(threads.submit(save, theirs.mount(memory_root), NEW))
        stack.enter_context(pause)

    def let_it_fail(call):
        stack.close()
        assert isinstance(rivals[0].exception(), PermissionError)

    ours.after(let_a_rival_write_its_files, slot="stat", path="*.index.json", nth=1)
    ours.before(let_it_fail, slot=WRITES, nth=1)
    with (
        ThreadPoolExecutor() as threads,
        contextlib.ExitStack() as stack,
        pytest.raises(tensorkeep.FileChangedError),
    ):
        save(ours.mount(memory_root), NEW)
    assert version_in(memory_root) == OLD


def test_a_note_that_comes_just_after_the_listing_is_heeded(memory_root, may_replace):
    save(memory_root, OLD)
    ours, theirs, pause, rivals = Faults(), Faults(), Pause(), []
    folder = memory_root.removeprefix("memory://")
    for name in files_of(NEW):
        theirs.before(pause, slot=WRITES, path=f"{folder}/{name}")

    def let_a_rival_leave_its_note(call):
        rivals.append(threads.submit(save, theirs.mount(memory_root), NEW))
        stack.enter_context(pause)

    ours.after(let_a_rival_leave_its_note, slot="list", path=f"{folder}/", nth=1)
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        save(ours.mount(memory_root), RETRAINED)
    assert isinstance(rivals[0].exception(), OSError)
    assert version_in(memory_root) == RETRAINED


def test_a_staged_model_has_the_side_files_that_its_index_names(memory_root, may_replace):
    def save_with(uri, config):
        files = {"config.json": config, "projection.pt": b"same"}
        tensorkeep.save(uri, {"w": np.ones(3)}, files=files, format="huggingface")

    save_with(memory_root, b"old")
    faults = Faults()
    faults.after(faults.crash, slot=WRITES, path="*.index.json")
    with pytest.raises(SimulatedCrash):
        save_with(faults.mount(memory_root), b"new")
    with tensorkeep.open_checkpoint(memory_root) as found:
        assert dict(found.files) == {"config.json": b"new", "projection.pt": b"same"}


@pytest.mark.parametrize("start", [save, lambda uri, version: write_tree(uri, files_of(version))])
def test_a_role_that_may_not_delete_replaces_the_config(memory_root, may_replace, start):
    start(memory_root, OLD)
    faults = Faults()
    faults.before(PermissionError("denied"), slot=("delete", "delete_many"))
    save(faults.mount(memory_root), NEW)
    assert version_in(memory_root) == NEW
    assert b"weight_map" in read_tree(memory_root)["model.safetensors.index.json"]


def kills(root, before, work):
    """Yields what `root` holds after `work` has died at each change, starting from `before`."""
    faults = Faults()
    uri = faults.mount(root)
    for nth in itertools.count(1):
        write_tree(root, before)
        faults.reset()
        faults.before(faults.crash, slot=CHANGES, nth=nth)
        with contextlib.suppress(SimulatedCrash):
            return work(uri)
        yield read_tree(root)
        fs.rmtree(root)


@pytest.mark.parametrize("replaces", [False, True], ids=["save", "save_pretrained"])
def test_an_export_that_was_killed_beside_a_config_can_be_repeated(
    memory_root, monkeypatch, replaces
):
    def work(uri, version=NEW, overwrite=not replaces):
        state, files = {"w": np.full(3, version)}, files_of(version)
        tensorkeep.save(uri, state, files=files, format="huggingface", overwrite=overwrite)

    monkeypatch.setitem(WRITERS, "huggingface", partial(export.write, may_replace=replaces))
    notes = 0
    for left in kills(memory_root, files_of(OLD), work):
        index = left.get("model.safetensors.index.json", b"")
        if index.startswith(b"An export"):
            notes += 1
            with pytest.raises(FileExistsError):
                work(memory_root, OTHER if replaces else NEW, overwrite=False)
        if b"weight_map" not in index:
            work(memory_root)
        assert version_in(memory_root) == NEW
    assert notes


@pytest.mark.parametrize(
    ("write", "other"),
    [
        (export.write_adapter, "model.safetensors"),
        (partial(export.write, may_replace=True), "model.fp16.safetensors"),
    ],
    ids=["an adapter beside its base", "a variant"],
)
def test_a_kill_leaves_whole_files_beside_a_model_that_still_loads(
    memory_root, monkeypatch, write, other
):
    monkeypatch.setitem(WRITERS, "huggingface", write)
    before = files_of(OLD) | {other: safetensors.numpy.save({"w": np.full(3, OLD)})}
    left = kills(memory_root, before, partial(save, version=NEW))
    assert {files["config.json"] for files in left} == {b"%d" % OLD, b"%d" % NEW}


@pytest.mark.parametrize("is_cleared", [False, True], ids=["a note", "the weights deleted"])
def test_the_next_export_mends_files_that_it_does_not_have(memory_root, may_replace, is_cleared):
    save(memory_root, OLD)
    for left in kills(memory_root, read_tree(memory_root), partial(save, version=NEW)):
        for name in left:
            if is_cleared and name.startswith("model"):
                fs.remove(f"{memory_root}/{name}")
        tensorkeep.save(memory_root, {"w": np.ones(3)}, format="huggingface")
        files = read_tree(memory_root)
        assert all(files[n] in (files_of(OLD)[n], files_of(NEW)[n]) for n in files_of(OLD))


def test_an_export_that_fails_beside_a_config_deletes_no_index_of_a_rival(memory_root, may_replace):
    write_tree(memory_root, files_of(OLD))
    faults, index = Faults(), "*/model.safetensors.index.json"
    faults.before(PermissionError("denied"), slot=WRITES, path=index, nth=2)
    winners = []

    def overtake(call):
        save(memory_root, OTHER)
        winners.append(OTHER)

    faults.before(overtake, slot=("delete", "delete_many"), path=index)
    with pytest.raises(PermissionError):
        save(faults.mount(memory_root), NEW)
    assert version_in(memory_root) == (OTHER if winners else NEW)


@pytest.mark.parametrize(
    ("write", "other"),
    [
        (export.write_adapter, "model.safetensors"),
        (partial(export.write, may_replace=True), "model.fp16.safetensors"),
        (partial(export.write, may_replace=True), "adapter_model.safetensors"),
    ],
    ids=["an adapter beside its base", "beside a variant", "beside an adapter"],
)
def test_a_failure_leaves_another_model_its_files(memory_root, monkeypatch, write, other):
    monkeypatch.setitem(WRITERS, "huggingface", write)
    before = {"config.json": b"old", other: safetensors.numpy.save({"w": np.full(3, OLD)})}
    write_tree(memory_root, before)
    faults = Faults()
    uri = faults.mount(memory_root)
    for nth in itertools.count(1):
        faults.reset()
        faults.before(PermissionError("denied"), slot=WRITES, nth=nth)
        with contextlib.suppress(PermissionError):
            save(uri, NEW)
            break
        assert read_tree(memory_root) == before
    assert nth > 5

"""What requests that arrive after their save was swept can leave, and what the soak excuses."""

import contextlib
import socket
import threading
from random import Random

import numpy as np
import pytest

import tensorkeep
from benchmarks.meddler import relay
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import collect, locate
from tests.support.trees import assert_same

from . import checker, leftovers
from .contents import Contents
from .episode import Episode
from .journal import OK, Journal
from .model import RunModel
from .network import RETRY, Network
from .worker import RunWorker


class Holding(Network):
    """Until it closes, it holds back step 2's manifest, and a copy of each of the first shards."""

    def __init__(self, server, journal, shards):
        super().__init__(server, Random(), journal)
        self._random.choice = lambda delays: None  # The delay that lasts until closing.
        self._shards, self._held = shards, set()
        self._connections = []

    def get_request(self):
        connection, address = super().get_request()
        self._connections.append(connection)
        return connection, address

    def server_close(self):
        """It waits for every connection, and here the client lives on."""
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def action_for(self, request):
        if request.method != "POST" or "/upload/" not in request.target:
            return relay
        if "manifest" in request.target:
            return self._deliver_late
        with self._lock:
            name = request.target.partition("name=")[2].partition("&")[0]
            is_held = "safetensors" in name and len(self._held) < self._shards
            if is_held and name not in self._held:
                self._held.add(name)
                return self._deliver_late
        return relay


class Repeating(Holding):
    """It holds back only the first request for a manifest, so the one that repeats it succeeds."""

    def action_for(self, request):
        action = super().action_for(request)
        if action is relay or self._held:
            return relay
        self._held.add(request.target)
        return action


@contextlib.contextmanager
def serving(network):
    stopped = threading.Event()
    thread = threading.Thread(target=network.serve_until, args=(stopped,))
    thread.start()
    try:
        yield network.endpoint
    finally:
        stopped.set()
        thread.join()


@pytest.fixture
def journal(gcs_root, tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal")) as journal:
        yield journal
    tensorkeep.configure(gcs_root, endpoint=None, cache=None, retry=None)


@pytest.fixture
def after_a_late_save(gcs_server, gcs_root, journal):
    """Step 1 is saved. Step 2 fails and is swept, and only then do its requests arrive."""
    episode = Episode("", "run", gcs_root, (), gcs_server.url, None, Contents(), {}, rot=0)

    def play(late_shards, has_step_1=True):
        save = {"rewind": False, "background": False}
        worker = RunWorker(episode, journal, Random(0))
        worker.connect(episode.server)
        if has_step_1:
            worker.call(worker.save_step, step=1, number=1, **save)

        with serving(Holding(episode.server, journal, late_shards)) as endpoint:
            failing = RunWorker(episode, journal, Random(0))
            failing.connect(endpoint, retry=RETRY | {"stall_timeout": 30})
            failing.call(failing.save_step, step=2, number=2, **save)
            assert not fs.glob(f"{episode.folder}/step_2/*")
        journal.note("calm")

        worker = RunWorker(episode, journal, Random(0))
        worker.connect(episode.server, retry=None)
        assert fs.exists(f"{episode.folder}/step_2/tensorkeep.manifest")
        restored = worker.call(worker.restore, step=None, how="whole")
        assert restored == ([1, 1, False] if has_step_1 else None)
        worker.call(worker.collect, min_age="0s", no_writers=True)
        return episode, journal.read()

    return play


def violations(episode, history):
    return checker.violations(history, RunModel(), episode.contents)


def warnings_in(history):
    return [text for call in history.calls for text in call.warnings]


def test_a_late_manifest_alone_is_passed_over_and_collected(after_a_late_save):
    episode, history = after_a_late_save(late_shards=0)
    assert [call.outcome for call in history.calls] == [OK, "DeadlineExceededError", OK, OK]
    assert not (history.late_shards or warnings_in(history) or violations(episode, history))
    assert not fs.glob(f"{episode.folder}/step_2/*")

    history.calls[2].warnings = [f"The index of {episode.folder} does not list step_2; delete it"]
    assert "Nothing explains" in violations(episode, history)[0]


def test_with_one_late_shard_it_stays_like_a_backup_that_is_half_copied(after_a_late_save):
    episode, history = after_a_late_save(late_shards=1)
    assert not (warnings_in(history) or violations(episode, history))
    assert not leftovers.dead_data(episode, history)

    [shard] = history.late_shards
    history.late_shards.clear()
    assert leftovers.dead_data(episode, history) == [
        f"step_2/{shard}",
        "step_2/tensorkeep.manifest",
    ]


def test_with_all_of_its_shards_it_is_pointed_out_like_a_backup(after_a_late_save):
    episode, history = after_a_late_save(late_shards=100)
    [warning] = warnings_in(history)
    assert "does not list step_2" in warning
    assert not (violations(episode, history) or leftovers.dead_data(episode, history))

    history.calls[2].warnings = [warning.replace("step_2", "step_1")]
    assert "Nothing explains" in violations(episode, history)[0]


def test_as_the_only_step_it_keeps_the_run_from_starting_over(after_a_late_save):
    episode, history = after_a_late_save(late_shards=100, has_step_1=False)
    assert history.calls[1].outcome == "ValueError"
    assert not violations(episode, history)

    history.late_shards.clear()
    assert "Nothing explains" in violations(episode, history)[0]


def test_a_retired_steps_late_manifest_keeps_the_base_that_made_it_whole(
    gcs_server, gcs_root, journal
):
    episode = Episode("", "run", gcs_root, (), gcs_server.url, None, Contents(), {}, rot=0)
    state = Contents().state(1)
    with serving(Repeating(episode.server, journal, shards=0)) as endpoint:
        tensorkeep.configure(gcs_root, endpoint=endpoint)
        with tensorkeep.CheckpointManager(episode.folder, keep_last=1, deltas=True) as manager:
            manager.save(1, state)
            manager.save(2, state)
        assert not fs.glob(f"{episode.folder}/step_1/*")

    worker = RunWorker(episode, journal, Random(0))
    worker.connect(episode.server)
    tensorkeep.CheckpointManager(episode.folder, keep_last=1).save(3, state)
    worker.collect(min_age="0s", no_writers=True)
    assert worker.steps() == [3]
    assert_same(tensorkeep.load(f"{episode.folder}/step_1"), state)
    history = journal.read()
    assert not leftovers.dead_data(episode, history)

    history.late_manifests.clear()
    assert leftovers.dead_data(episode, history)[0] == "step_1/tensorkeep.manifest"


def test_a_late_manifest_goes_with_the_trash_that_has_its_last_shards(gcs_root):
    def deny(call):
        raise PermissionError("Injected")

    faults, big = Faults(), np.arange(3 << 20, dtype=np.int32)
    manager = tensorkeep.CheckpointManager(faults.mount(gcs_root), incremental=True)
    for step in (1, 2):
        manager.save(step, {"frozen": big, "step": np.full(1 << 16, step)})
    late = fs.read_bytes(manifest := f"{gcs_root}/step_2/tensorkeep.manifest")
    manager.delete(2)
    fs.write_bytes(manifest, late)
    faults.before(deny, slot=("delete", "delete_many"))
    with pytest.warns(UserWarning, match="Unused files remain"):
        manager.delete(1)

    collect(locate(gcs_root), no_writers=True)
    assert not fs.glob(f"{gcs_root}/*/*")

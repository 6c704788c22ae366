"""A whole step that a killed writer leaves behind a later one, and what the soak excuses."""

import contextlib
import os
import signal
from pathlib import Path
from random import Random

import pytest

import tensorkeep
from tensorkeep.testing import Faults
from tests.support.trees import assert_same

from . import checker, denials
from .contents import Contents
from .episode import Episode
from .journal import OK, Journal
from .model import DAMAGED, RunModel
from .processes import FORK, WATCHDOG_SECONDS
from .worker import RunWorker

MANIFEST = {"slot": ("write_file", "commit"), "path": "*manifest", "nth": 1}


class Gate:
    """A place at which another process waits."""

    def __init__(self):
        self.reached, self.opened = FORK.Event(), FORK.Event()

    def __call__(self, call):
        self.reached.set()
        assert self.opened.wait(WATCHDOG_SECONDS)


class Story:
    def __init__(self, episode, journal):
        self.episode, self.journal = episode, journal
        self.reader = RunWorker(episode, journal, Random(0))

    def start_saving(self, step, *, rewind=False, before=None, after=None):
        """In a process of its own, with actions on either side of its manifest."""

        def save():
            faults, worker = Faults(), RunWorker(self.episode, self.journal, Random(0))
            worker.folder = faults.mount(self.episode.folder)
            for when, action in ((faults.before, before), (faults.after, after)):
                if action:
                    when(action, **MANIFEST)
            worker.call(worker.save_step, step=step, number=step, rewind=rewind, background=False)

        process = FORK.Process(target=save, daemon=True)
        process.start()
        return process

    def die(self, call):
        self.journal.note("fault", kind="kill")
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_a_rewind(self):
        self.start_saving(3).join()
        self.start_saving(2, rewind=True, after=self.die).join()

    def kill_an_overtaken_save(self):
        """A reader lists the run's first whole step, which revokes no claim as a commit would."""
        slow = self.start_saving(2, before=(unpublished := Gate()), after=self.die)
        assert unpublished.reached.wait(WATCHDOG_SECONDS)
        quick = self.start_saving(3, after=(uncommitted := Gate()))
        assert uncommitted.reached.wait(WATCHDOG_SECONDS)
        assert self.reader.call(self.reader.steps) == [3]
        for gate, process in ((uncommitted, quick), (unpublished, slow)):
            gate.opened.set()
            process.join()

    def lose_step_3(self):
        def damage():
            Path(self.episode.folder, "step_3", "tensorkeep.manifest").write_text("spoilt")
            return ["<save #3>"]

        assert self.reader.call(self.reader.steps) == [3]
        self.reader.call(damage)
        self.reader.call(self.reader.restore, step=None, how="whole")
        self.reader.call(self.reader.steps)
        self.journal.note("calm")
        return self.journal.read()

    def violations(self, history):
        return checker.violations(history, RunModel(), self.episode.contents)


@pytest.fixture
def story(tmp_path):
    episode = Episode("", "run", str(tmp_path), (), None, None, Contents(), {}, rot=0)
    with contextlib.closing(Journal(tmp_path / "journal")) as journal:
        yield Story(episode, journal)


@pytest.mark.parametrize("strand", [Story.kill_a_rewind, Story.kill_an_overtaken_save])
def test_it_is_pointed_out_once_no_listed_step_is_left(story, strand):
    strand(story)
    history = story.lose_step_3()
    *_, restore, steps = history.calls
    assert (restore.outcome, steps.outcome) == (DAMAGED, "ValueError")
    assert "does not list step_2;" in steps.value
    assert_same(tensorkeep.load(f"{story.episode.folder}/step_2"), Contents().state(2))
    assert not story.violations(history)

    [killed] = [call for call in history.calls if call.arguments.get("step") == 2]
    killed.outcome = OK
    assert "Nothing explains" in story.violations(history)[0]


def test_it_is_no_excuse_while_a_listed_step_is_sound(story):
    story.kill_a_rewind()
    history = story.lose_step_3()
    *_, damage, restore, _ = history.calls
    history.calls.remove(restore)
    damage.value = []
    assert "No order of the calls allows" in story.violations(history)[0]


def test_an_uncommitted_step_that_nobody_may_commit_vanishes_with_its_manifest(story):
    def deny(call):
        story.journal.note("fault", kind=denials.SAVE)
        raise PermissionError("Injected")

    faults, worker = Faults(), story.reader
    faults.after(lambda call: faults.before(deny, slot=MANIFEST["slot"]), **MANIFEST)
    worker.folder = faults.mount(story.episode.folder)
    worker.call(worker.save_step, step=3, number=3, rewind=False, background=False)
    story.reader = RunWorker(story.episode, story.journal, Random(0))
    story.reader.folder = worker.folder
    history = story.lose_step_3()
    save, *_, restore, steps = history.calls
    assert save.outcome == "PermissionError" and (restore.value, steps.value) == (None, [])
    assert not story.violations(history)

    save.outcome = OK
    assert "No order of the calls allows" in story.violations(history)[0]

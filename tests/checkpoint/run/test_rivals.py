"""Managers, evaluators and a collector on one root, as their storage calls interleave."""

import itertools
import random
import threading
import uuid
import warnings

import pytest

import tensorkeep
from tensorkeep import CheckpointManager, FileChangedError
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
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
from tests.support.trees import assert_same

# In memory, these are the calls that see or change anything: an open file is a snapshot.
CHANGES = ("commit", "delete")
CALLS = ("stat", "list", "new_random_access_file", *CHANGES)


class Stage:
    """Runs actors on threads, one storage call at a time, and checks the run after each change."""

    def __init__(self):
        self._bucket = f"memory://{uuid.uuid4().hex}"
        self._mounts = []
        for actor in range(3):
            faults = Faults()
            faults.before(lambda call, actor=actor: self._yield(actor, call), slot=CALLS)
            faults.after(lambda call, actor=actor: self._reply(actor, call), slot=CHANGES)
            self._mounts.append(through(faults, self._bucket))
            tensorkeep.configure(self._mounts[-1], retry={"initial_delay": 1e-6})
        self.root = f"{self._bucket}/run"

    def reset(self, files):
        top = locate(self.root)
        top.delete_files(files_in(self.root))
        for name, data in files.items():
            fs.write_bytes(f"{self.root}/{name}", data)

    def play(self, actors, choose, *, starts_whole=True, loses_reply=lambda actor, call: False):
        """`choose` picks who makes the next call. Returns each one's result or refusal."""
        self._loses_reply = loses_reply
        self._turns = [threading.Semaphore(0) for _ in actors]
        self._stopped = threading.Semaphore(0)
        self._next, self.counts, outcomes = {}, [0] * len(actors), {}

        def act(number):
            try:
                outcomes[number] = actors[number](f"{self._mounts[number]}/run")
            except Exception as error:
                outcomes[number] = error
            self._stopped.release()

        for number in range(len(actors)):
            threading.Thread(target=act, args=(number,), daemon=True).start()
            self._stopped.acquire()
        while self._next:
            number = choose(sorted(self._next), self.counts)
            call = self._next.pop(number)
            self.counts[number] += 1
            self._turns[number].release()
            self._stopped.acquire()
            is_new_shard = call.slot == "commit" and call.path.endswith(".safetensors")
            if starts_whole and call.slot in CHANGES and not is_new_shard:
                assert whole_steps(self.root), f"nothing is listed after {call}"
        for outcome in outcomes.values():
            if isinstance(outcome, Exception) and not is_refusal(outcome):
                raise outcome
        return [outcomes[number] for number in range(len(actors))]

    def _yield(self, actor, call):
        self._next[actor] = call
        self._stopped.release()
        self._turns[actor].acquire()

    def _reply(self, actor, call):
        if self._loses_reply(actor, call):
            raise ConnectionError("reply lost")


def is_refusal(error):
    is_overtaken = isinstance(error, FileChangedError) and "was not saved" in str(error)
    return is_overtaken or (type(error) is ValueError and "rewind=True" in str(error))


def saver(author, *steps, rewind=False, incremental=True):
    def save(root):
        manager = CheckpointManager(root, keep_last=1, incremental=incremental)
        for number, step in enumerate(steps):
            manager.save(step, state_at(step, author), rewind=rewind and (number == 0))
        return steps[-1]

    return save


def collector(root):
    locate(root).find()  # Waits for a turn, so that the claims made until then are older.
    collect(locate(root), min_age=0)  # Takes every writer for dead.


def reader(root):
    restored = CheckpointManager(root).restore()
    assert_same(restored.state, state_at(restored.step, restored.state["author"]))
    assert CheckpointManager(root).latest_step() is not None


def evaluator(root):
    """Whatever it pins it can read, and its score lands on no other save."""
    manager = CheckpointManager(root)
    for step in itertools.islice(manager.follow(timeout=0), 2):
        with manager.pin(step):
            state = manager.restore(step=step).state
            assert_same(state, state_at(step, state["author"]))
            manager.set_metrics(step, {"author": state["author"]})
    restored = manager.restore()
    assert restored.metrics in ({}, {"author": restored.state["author"]})


def in_turn(*actors):
    return lambda root: next(filter(None, [actor(root) for actor in actors]), None)


RIVALS = {
    "reuse while its last user is retired": (saver(1, 8), saver(2, 4, incremental=False)),
    "the same step": (saver(1, 4), saver(2, 4)),
    "a reader": (reader, saver(2, 4, 5)),
    "an evaluator beside a stalled replacement": (saver(1, 2, rewind=True), evaluator),
}
SLOWER_RIVALS = {
    "a late writer": (saver(1, 3), saver(2, 4, 5)),
    "a collected writer": (saver(1, 4), collector),
    "a stalled collector": (in_turn(saver(1, 4), collector), saver(2, 2, 3, rewind=True)),
    "a name that is being deleted": (saver(1, 4), saver(2, 2, rewind=True, incremental=False)),
    "a step replaced in place": (saver(1, 2, rewind=True), in_turn(collector, saver(2, 3))),
    "a stalled evaluator": (evaluator, in_turn(saver(2, 4, 5), collector)),
    "an evaluator beside a stalled save": (saver(1, 4), evaluator),
    "an evaluator and a rewind": (evaluator, saver(2, 1, 2, rewind=True)),
    "an evaluator and a step replaced in place": (evaluator, saver(2, 2, rewind=True)),
}


@pytest.fixture(scope="module")
def stage():
    return Stage()


def snapshot_of(root):
    return {name: fs.read_bytes(f"{root}/{name}") for name in files_in(root)}


@pytest.fixture(scope="module")
def start():
    root = f"memory://{uuid.uuid4().hex}/run"
    filled(through(Faults(), root), [1, 2], keep_last=1, incremental=True)
    return snapshot_of(root)


def check_ending(stage, outcomes):
    saved = [outcome for outcome in outcomes if type(outcome) is int]
    [latest] = whole_steps(stage.root)
    if saved and not any(isinstance(outcome, Exception) for outcome in outcomes):
        assert latest in saved
    filled(stage.root, [9], keep_last=1)
    assert not unused_files(stage.root)


@pytest.mark.parametrize(
    "case", [*RIVALS, *(pytest.param(case, marks=pytest.mark.interop) for case in SLOWER_RIVALS)]
)
def test_one_stalls_before_each_call_while_the_other_runs(stage, start, case):
    for stall in itertools.count():
        stage.reset(start)
        outcomes = stage.play(
            (RIVALS | SLOWER_RIVALS)[case],
            lambda ready, counts, stall=stall: ready[0] if counts[0] < stall else ready[-1],
        )
        check_ending(stage, outcomes)
        if stage.counts[0] <= stall:
            break
    assert stall > 5


@pytest.mark.parametrize("nth", [1, 2], ids=["claim", "commit"])
@pytest.mark.parametrize(
    "rival",
    [collector, pytest.param(saver(2, 2, rewind=True), marks=pytest.mark.interop)],
    ids=["gc", "rewind"],
)
def test_a_rival_stalls_before_each_call_while_a_lost_write_is_repeated(stage, start, rival, nth):
    for stall in itertools.count():
        writes = []

        def loses_reply(actor, call, writes=writes):
            is_counted = actor == 0 and call.path.endswith(".run")
            writes += [call] * is_counted
            return is_counted and len(writes) == nth

        def choose(ready, counts, stall=stall, writes=writes):
            return ready[-1] if len(writes) == nth and counts[1] < stall else ready[0]

        stage.reset(start)
        check_ending(stage, stage.play([saver(1, 4), rival], choose, loses_reply=loses_reply))
        if stage.counts[1] <= stall:
            break
    assert stall > 5


def bursts(seed):
    """Stays with one actor for a while, since most faults need a long stall."""
    dice, current = random.Random(seed), [None]
    switch = dice.choice([0.05, 0.15, 0.5])

    def choose(ready, counts):
        if current[0] not in ready or dice.random() < switch:
            current[0] = dice.choice(ready)
        return current[0]

    return choose


def bursts_with_losses(seed, loss):
    """A lost write of the index ends a burst, so that rivals act before it is repeated."""
    dice, choosers = random.Random(seed), [bursts(seed)]

    def loses_reply(actor, call):
        if (is_lost := dice.random() < loss) and call.path.endswith(".run"):
            choosers.append(bursts(dice.random()))
        return is_lost

    return lambda *position: choosers[-1](*position), loses_reply


@pytest.mark.parametrize("loss", [0, 0.3], ids=["replies arrive", "replies get lost"])
@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 300), marks=pytest.mark.interop)], ids=str
)
def test_three_actors_in_random_orders(stage, start, seeds, loss):
    for seed in seeds:
        dice = random.Random(seed)
        savers = [
            saver(
                author,
                *sorted(dice.sample(range(1, 7), 2)),
                rewind=dice.random() < 0.5,
                incremental=dice.random() < 0.7,
            )
            for author in (1, 2)
        ]
        stage.reset(start)
        third = dice.choice([collector, in_turn(collector, collector), in_turn(reader, collector)])
        choose, loses_reply = bursts_with_losses(seed, loss)
        check_ending(stage, stage.play([*savers, third], choose, loses_reply=loses_reply))


@pytest.mark.parametrize("loss", [0, 0.3], ids=["replies arrive", "replies get lost"])
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.interop)], ids=str
)
def test_two_evaluators_and_a_trainer_in_random_orders(stage, start, seeds, loss):
    for seed in seeds:
        dice = random.Random(seed)
        trainer = saver(1, *sorted(dice.sample(range(1, 7), 3)), rewind=True)
        actors = [trainer, evaluator, dice.choice([evaluator, in_turn(collector, evaluator)])]
        stage.reset(start)
        choose, loses_reply = bursts_with_losses(seed, loss)
        check_ending(stage, stage.play(actors, choose, loses_reply=loses_reply))


@pytest.mark.parametrize("stalled", [0, 1], ids=["the deletion", "the save"])
def test_a_step_is_deleted_while_a_save_builds_on_it(stage, memory_root, stalled):
    filled(through(Faults(), memory_root), [1, 4], incremental=True)
    start = snapshot_of(memory_root)
    actors = [
        lambda root: CheckpointManager(root).delete(4),
        lambda root: filled(root, [5], incremental=True),
    ]
    for stall in itertools.count():

        def choose(ready, counts, stall=stall):
            wanted = stalled if counts[stalled] < stall else 1 - stalled
            return wanted if wanted in ready else ready[0]

        stage.reset(start)
        stage.play(actors, choose)
        assert whole_steps(stage.root) == [1, 5]
        assert not unused_files(stage.root)
        if stage.counts[stalled] <= stall:
            break
    assert stall > 5


def test_two_managers_set_one_damaged_step_aside(stage, memory_root):
    filled(memory_root, [1, 2])
    damage(memory_root, 2)
    start = snapshot_of(memory_root)

    def resume(author):
        def act(root):
            manager = CheckpointManager(root)
            manager.restore()
            manager.save(2, state_at(2, author))

        return act

    for seed in range(25):
        stage.reset(start)
        with warnings.catch_warnings(action="ignore"):
            stage.play([resume(1), resume(2)], bursts(seed), starts_whole=False)
        assert tensorkeep.load(f"{stage.root}/step_2")["author"] in (1, 2)
        evidence = {
            f"step_2/{name.partition('/')[2]}": data
            for name, data in snapshot_of(stage.root).items()
            if ".damaged-" in name
        }
        assert evidence == {k: v for k, v in start.items() if k.startswith("step_2/")}

import itertools
import pickle
from dataclasses import replace

import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.internals import plugins_memory as memory
from tests.support.internals import retry
from tests.support.stores import read_tree, write_tree


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Time passes only by sleeping, and takes none."""
    pauses = []
    monkeypatch.setattr(retry, "sleep", pauses.append)
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: sum(pauses)}))
    return pauses


def failing(times, error=ConnectionResetError):
    counter = itertools.count()

    def attempt():
        if next(counter) < times:
            raise error("Reset")
        return "done"

    return attempt


def test_pauses_are_jittered_and_double_up_to_a_cap(pauses):
    assert fs.RetryPolicy(initial_delay=1, max_delay=8).run(failing(7)) == "done"
    caps = [1, 2, 4, 8, 8, 8, 8]
    assert all(cap / 2 <= pause <= cap for cap, pause in zip(caps, pauses, strict=True))
    assert len(set(pauses)) == 7


def test_the_deadline_ends_it_and_no_outer_policy_starts_again(pauses):
    policy = fs.RetryPolicy(deadline=50)
    with pytest.raises(TimeoutError, match=r"50 s \(Reset\)") as caught:
        policy.run(lambda: policy.run(failing(1000)))
    assert sum(pauses) == pytest.approx(50)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_progress_renews_the_deadline(pauses):
    policy = fs.RetryPolicy(deadline=1)
    assert policy.run(failing(100), progress=itertools.count().__next__) == "done"
    assert sum(pauses) > 1


@pytest.mark.parametrize(
    "kind", [PermissionError, FileNotFoundError, fs.FileChangedError, KeyError]
)
def test_an_answer_is_not_retried(kind):
    with pytest.raises(kind):
        fs.RetryPolicy().run(failing(1, kind))


def test_the_file_api_rides_out_lost_requests_and_replies(memory_root):
    faults, files = Faults(), {f"dir/{number}": bytes(number) for number in range(10)}
    uri = faults.mount(memory_root, retry=fs.RetryPolicy(max_delay=0.1))
    faults.flaky(0.3)
    write_tree(f"{uri}/a", files)
    fs.rename(f"{uri}/a", f"{uri}/b")
    assert fs.listdir(uri) == ["b"]
    assert read_tree(f"{uri}/b") == files
    assert tensorkeep.metrics()[uri.partition(":")[0]]["retries"] > 10


def test_a_deletion_whose_reply_was_lost_succeeds(memory_root):
    faults = Faults()
    uri = faults.mount(memory_root)
    fs.write_bytes(uri, b"")
    faults.after(TimeoutError(), slot="delete")
    fs.remove(uri)
    assert not fs.exists(uri)


def test_a_broken_listing_neither_loses_nor_repeats(register):
    lengths = iter([2, 1, 3])

    def broken(store, prefix, *, recursive):
        length = next(lengths, None)
        yield from [(prefix + name, fs.Stat()) for name in "abcd"][:length]
        if length:
            raise ConnectionError

    uri = f"{register(replace(memory.OPS, list=broken))}://bucket"
    assert list(fs.walk(uri)) == [(uri, [], ["a", "b", "c", "d"])]

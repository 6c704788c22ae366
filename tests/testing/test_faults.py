import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkeep import RetryPolicy
from tensorkeep.testing import Faults, Pause, SimulatedCrash
from tests.support.internals import locate

QUICK = RetryPolicy(initial_delay=0.001, max_delay=0.001)


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def real(memory_root):
    return locate(memory_root) / "file"


@pytest.fixture
def faulty(faults, real):
    return locate(faults.mount(real.uri, retry=QUICK))


def write(location, data, **conditions):
    location.write([memoryview(data)], **conditions)


def read(location):
    stat = location.stat_entry()
    out = bytearray(stat.size)
    with location.open(stat) as reader:
        reader.read(0, memoryview(out))
    return bytes(out)


def test_calls_are_recorded_with_their_paths(faults, faulty, real):
    write(faulty, b"data")
    assert read(real) == b"data"
    assert [(call.slot, call.path) for call in faults.calls] == [
        (slot, real.path) for slot in ("new_writable_file", "append", "commit")
    ]


def test_a_rule_picks_by_slot_path_and_count(faults, faulty):
    faults.before(PermissionError(), slot="commit", path="*/b", nth=2)
    for name in "aba":
        write(faulty / name, b"")
    with pytest.raises(PermissionError, match="file/b"):
        write(faulty / "b", b"")
    write(faulty / "b", b"")


def test_a_misspelt_slot_is_refused(faults):
    with pytest.raises(ValueError, match="comit"):
        faults.before(OSError(), slot="comit")


def test_a_lost_reply_has_taken_effect(faults, faulty, real):
    faults.after(ConnectionError(), slot="commit", nth=1)
    write(faulty, b"mine", if_absent=True)
    assert read(real) == b"mine"
    assert [call.slot for call in faults.calls].count("commit") == 2


def test_nothing_reaches_the_store_after_a_crash(faults, faulty, real):
    survivor = faulty.create()
    faults.before(faults.crash, slot="commit")
    with pytest.raises(SimulatedCrash):
        write(faulty, b"data")
    with pytest.raises(SimulatedCrash):
        faulty.find()
    assert faults.calls[-1].slot == "commit"
    faults.reset()
    assert faulty.find() is None
    with pytest.raises(SimulatedCrash):
        survivor.commit()
    assert real.find() is None


def test_crash_everywhere_visits_both_sides_of_each_call(faults, faulty, real):
    published = []
    for _ in faults.crash_everywhere(lambda: write(faulty, b"data")):
        published.append(real.find() is not None)
    assert published == [False] * 5 + [True]


def test_crash_everywhere_goes_on_past_a_call_that_raises(faults, faulty):
    points = list(faults.crash_everywhere(lambda: (faulty.find(), write(faulty / "a", b""))))
    assert len(points) == 8


def test_flakiness_repeats_with_its_seed_and_is_ridden_out(real):
    write(real, b"data")

    def calls(seed):
        faults = Faults(seed=seed)
        faults.flaky(0.3)
        faulty = locate(faults.mount(real.uri, retry=QUICK))
        assert all(read(faulty) == b"data" for _ in range(20))
        return faults.calls

    assert calls(1) == calls(1) != calls(2)


def test_flip_bit_damages_one_bit_of_the_reply_only(faults, faulty, real):
    write(real, bytes(100))
    faults.after(faults.flip_bit)
    assert int.from_bytes(read(faulty)).bit_count() == 1
    assert read(real) == bytes(100)


def test_a_rival_can_act_while_a_call_is_paused(faults, faulty, real):
    pause = Pause()
    faults.before(pause, slot="commit")
    with ThreadPoolExecutor() as pool:
        late = pool.submit(write, faulty, b"late", if_absent=True)
        with pause:
            write(real, b"early", if_absent=True)
    assert isinstance(late.exception(), FileExistsError)
    assert read(real) == b"early"


def test_only_the_suite_needs_pytest():
    code = "import sys; from tensorkeep.testing import FakeGCS; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

"""The suite has teeth: it passes a sound plugin, and fails each broken one."""

import contextlib
import inspect
import multiprocessing
import threading
from dataclasses import replace
from functools import partial

import pytest

from tensorkeep import filesystem as fs
from tensorkeep.testing import PluginSuite
from tests.support.internals import Subject
from tests.testing.broken_plugins import CAUGHT_BY, Server, Sound, table_of

PAGE_SIZE = 40


@pytest.fixture
def run(register):
    """Runs one test of the suite on two hosts' stores of the class `store`."""

    def run(test, store, **changes):
        with contextlib.ExitStack() as stack:
            server = Server({}, threading.RLock())
            if "across_hosts" in test:  # Its rivals are processes.
                manager = stack.enter_context(multiprocessing.get_context("fork").Manager())
                server = Server(manager.dict(), manager.RLock())
            tables = [replace(table_of(store, server), **changes) for _ in range(2)]
            root, second_host = (f"{register(table)}://bucket" for table in tables)
            subject = Subject(root, lambda ops: ops, PAGE_SIZE)
            arguments = {
                "subject": subject,
                "second_host": second_host,
                "elsewhere": subject.through(second_host),
                "deny": partial(deny, server),
                "slot": "copy",
                "op": "stat",
            }
            method = getattr(PluginSuite(), test)
            method(*(arguments[name] for name in inspect.signature(method).parameters))

    return run


@contextlib.contextmanager
def deny(server, uri):
    server.denied.add(uri.partition("://")[2])
    yield
    server.denied.clear()


@pytest.mark.parametrize(
    ("store", "test"), CAUGHT_BY, ids=lambda value: getattr(value, "__name__", value)
)
def test_a_broken_plugin_fails_where_a_sound_one_passes(run, store, test):
    run(test, Sound)
    with pytest.raises((AssertionError, OSError, pytest.fail.Exception)):
        run(test, store)


def test_an_absent_capability_is_a_skip_that_names_it(run):
    with pytest.raises(pytest.skip.Exception, match=r"declare.*conditional_commit"):
        run("test_one_of_many_creators_wins", Sound, capabilities=fs.Capabilities())


def test_an_absent_fixture_is_a_skip_that_names_it(pytester):
    pytester.makepyfile("""
        import pytest
        from tensorkeep.testing import PluginSuite

        class TestMemory(PluginSuite):
            @pytest.fixture
            def root(self):
                return "memory://one-fixture"
    """)
    result = pytester.runpytest_subprocess("-rs", "-k", "elsewhere or hosts or denied")
    assert result.parseoutcomes().keys() == {"skipped", "deselected"}
    for fixture in ("second_host", "second_route", "deny"):
        assert f"Supply a {fixture} fixture" in result.stdout.str()


def test_the_suite_cleans_up_after_itself_and_only_that(root):
    fs.write_bytes(f"{root}/mine", b"")
    subject = Subject(root, lambda ops: ops, PAGE_SIZE)
    subject.put_each(["a", "b/c/d"])
    subject.call("create_dir", "empty")
    subject.clear()
    assert fs.listdir(root) == ["mine"]


class TestWithoutCapabilities(PluginSuite):
    page_size = PAGE_SIZE

    @pytest.fixture
    def root(self, register):
        modest = fs.Capabilities(request_size=100_000)
        return f"{register(replace(table_of(Sound), capabilities=modest))}://bucket"

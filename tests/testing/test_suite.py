"""The suite has teeth: it passes a sound plugin, and fails each broken one."""

import inspect
from dataclasses import replace

import pytest

from tensorkeep import filesystem as fs
from tensorkeep.testing import PluginSuite
from tensorkeep.testing.suite.subject import Subject
from tests.testing.broken_plugins import CAUGHT_BY, Sound, table_of

PAGE_SIZE = 40


def run(test, scheme):
    method = getattr(PluginSuite(), test)
    subject = Subject(f"{scheme}://bucket", lambda ops: ops, PAGE_SIZE)
    method(subject, *["copy"] * ("slot" in inspect.signature(method).parameters))


@pytest.mark.parametrize("store", CAUGHT_BY, ids=lambda store: store.__name__)
def test_a_broken_plugin_fails_where_a_sound_one_passes(register, store):
    run(CAUGHT_BY[store], register(table_of(Sound)))
    with pytest.raises((AssertionError, OSError, pytest.fail.Exception)):
        run(CAUGHT_BY[store], register(table_of(store)))


def test_an_absent_capability_is_a_skip_that_names_it(register):
    scheme = register(replace(table_of(Sound), capabilities=fs.Capabilities()))
    with pytest.raises(pytest.skip.Exception, match="does not declare conditional_commit"):
        run("test_one_of_many_creators_wins", scheme)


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

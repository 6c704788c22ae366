"""Names, listings and directories."""

import contextlib

import pytest

from .subject import Subject

AWKWARD_NAMES = (
    *("two words", " leading", "trailing ", "a+b", "a b", "100%", "%41", "A", "a%2Fb"),
    *("what?x=1&y=2", "tag#1", "star*", "[ab]", "a_c", "abc", "{x,y}", 'it\'s "so"', "<&>"),
    *("-dash", "~", ".hidden", "dots..", "a:b;c@d", "back\\slash", "модель", "模型", "\U0001f9ea"),
)


class ListingContract:
    def test_an_empty_prefix_lists_nothing(self, subject: Subject) -> None:
        for recursive in (True, False):
            assert subject.entries("nowhere/", recursive=recursive) == []
            assert subject.entries("nothing", recursive=recursive) == []

    def test_a_recursive_listing_gives_each_file_once(self, subject: Subject) -> None:
        names = ["a", "b/c", "b/d/e", "b0", "f/g/h/i"]
        subject.put_each(names)
        assert subject.files() == names
        assert subject.files("b/") == ["b/c", "b/d/e"]

    def test_a_shallow_listing_shows_files_and_directories(self, subject: Subject) -> None:
        subject.put_each(["a", "b/c", "b/d/e", "f/g/h/i"])
        assert subject.children() == {"a", "b/", "f/"}
        assert subject.children("b/") == {"c", "d/"}

    def test_a_prefix_may_end_inside_a_name(self, subject: Subject) -> None:
        subject.put_each(["step_1", "step_10/shard", "step_2", "stepx1"])
        assert subject.files("step_1") == ["step_1", "step_10/shard"]
        assert subject.children("step_1") == {"step_1", "step_10/"}
        assert subject.files("step_1/") == []

    def test_a_listing_agrees_with_stat(self, subject: Subject) -> None:
        subject.put("file", b"12345")
        listed, stat = dict(subject.entries())["file"], subject.stat("file")
        assert listed.size == 5
        assert listed.version in (None, stat.version)

    def test_a_listing_is_never_stale(self, subject: Subject) -> None:
        subject.put("first")
        assert subject.children() == {"first"}
        assert not subject.exists("second")
        subject.put("second")
        subject.call("delete", "first")
        assert subject.children() == {"second"}
        assert subject.exists("second")

    def test_listing_and_deleting_go_past_one_page(self, subject: Subject) -> None:
        names = [f"{number:05}" for number in range(subject.page_size + 3)]
        subject.put_each([*names, "last/file"])
        assert subject.files() == [*names, "last/file"]
        assert subject.children() == {*names, "last/"}
        subject.ops.delete_many(subject.store, [subject.path(name) for name in names])
        assert subject.files() == ["last/file"]

    def test_names_are_taken_literally(self, subject: Subject) -> None:
        subject.put_each(AWKWARD_NAMES)
        assert subject.files() == sorted(AWKWARD_NAMES)
        for name in AWKWARD_NAMES:
            assert subject.get(name) == name.encode()
        for prefix in ("a_", "%", "[ab]", "*", "?", "a+", "a ", "what?", "tag#", "мод"):
            assert subject.files(prefix) == sorted(n for n in AWKWARD_NAMES if n.startswith(prefix))
        for name in AWKWARD_NAMES[::2]:
            subject.call("delete", name)
        assert subject.files() == sorted(AWKWARD_NAMES[1::2])
        subject.ops.delete_many(subject.store, [subject.path(n) for n in AWKWARD_NAMES[1::2]])
        assert subject.files() == []

    def test_directory_names_are_taken_literally(self, subject: Subject) -> None:
        directory = "a b+[c]%41#?模/"
        subject.put(f"{directory}file")
        assert subject.children() == {directory}
        assert subject.children(directory) == {"file"}

    def test_an_empty_directory_can_be_made_and_removed(self, subject: Subject) -> None:
        """A store without real directories must keep the marker file `empty/`."""
        subject.put("file")
        subject.call("create_dir", "empty")
        assert subject.children() == {"empty/", "file"}
        assert subject.children("empty/") == set()
        subject.call("delete_dir", "empty")
        assert subject.children() == {"file"}

    def test_removing_a_directory_that_is_not_empty_deletes_nothing(self, subject: Subject) -> None:
        """The core tidies up by removing directories that may still hold other people's files."""
        names = ["deep/down/file", "flat/file", "hidden/.file"]
        subject.put_each(names)
        for directory in ("deep", "flat", "hidden"):
            with contextlib.suppress(OSError):
                subject.call("delete_dir", directory)
        assert subject.files() == names

    def test_real_directories_exist_by_themselves(self, subject: Subject) -> None:
        subject.needs("real_directories")
        subject.put("parent/file")
        with pytest.raises(FileExistsError):
            subject.call("create_dir", "parent")
        with pytest.raises(OSError):
            subject.call("delete_dir", "parent")
        subject.call("delete", "parent/file")
        assert subject.stat("parent").is_directory
        subject.call("delete_dir", "parent")
        assert not subject.exists("parent")
        with pytest.raises(FileNotFoundError):
            subject.call("delete_dir", "parent")

    def test_a_file_never_replaces_a_real_directory(self, subject: Subject) -> None:
        subject.needs("real_directories")
        subject.put("parent/file", b"kept")
        for name in ("parent", "parent/file/below"):
            with pytest.raises(OSError):
                subject.put(name)
        assert subject.get("parent/file") == b"kept"

"""Finding runtimes: importing no library unasked, and letting any library join."""

import dataclasses
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import tensorkeep
from tensorkeep import load, runtime


def run(code, *arguments, cwd=None):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    subprocess.run(command, check=True, cwd=cwd)


def test_numpy_alone_reads_everything_and_imports_no_framework(local_root):
    tensorkeep.save(local_root, {"w": torch.ones(2, dtype=torch.bfloat16), "size": torch.Size([2])})
    code = """
        import collections, sys, tensorkeep

        state = tensorkeep.load(sys.argv[1], framework="numpy", select="w")
        assert state["w"].tolist() == [1, 1]
        named = collections.namedtuple("Named", "w")(**state)
        tensorkeep.save("memory://copy", named)
        tensorkeep.load("memory://copy", into=named)
        assert not {"torch", "jax", "tensorflow", "keras"} & set(sys.modules)

        sys.modules["torch"] = None  # As if it were not installed.
        assert tensorkeep.load(sys.argv[1], framework="numpy")["size"] == [2]
        try:
            tensorkeep.load(sys.argv[1])
        except ImportError as error:
            assert "framework='numpy'" in str(error)
        else:
            raise AssertionError("it loaded")
    """
    run(code, local_root)


LIBRARY = """
import numpy as np
from tensorkeep.runtime import ArrayLibrary


class Vector(list):
    pass


LIBRARY = ArrayLibrary(
    is_tensor=lambda kind: kind is Vector,
    to_host=lambda vector: np.array(vector, float),
    from_host=lambda array, device: Vector(array.tolist()),
)
"""


def joined(name, **changes):
    """The `Vector` type of a newly registered library."""
    exec(LIBRARY, module := {})
    runtime.register(name, dataclasses.replace(module["LIBRARY"], **changes))
    return module["Vector"]


def test_a_library_joins_by_registering(saved):
    vector = joined("vectors")
    uri = saved(vector([1, 2]))
    for loaded in (load(uri), load(uri, into=(target := vector([0, 0])))):
        assert (type(loaded), loaded, target) == (vector, [1, 2], [0, 0])
    assert load(uri, framework="torch").tolist() == [1, 2]
    assert type(load(saved(np.ones(1)), framework="vectors")) is vector
    with pytest.raises(ValueError, match=r"already.*'torch'"):
        joined("torch")
    with pytest.raises(TypeError, match="not an ArrayLibrary"):
        runtime.register("other", {})


def test_registering_the_same_library_again_changes_nothing():
    exec(LIBRARY, module := {})
    runtime.register("twice", module["LIBRARY"])
    runtime.register("twice", module["LIBRARY"])
    with pytest.raises(ValueError, match=r"already.*'twice'"):
        joined("twice")


@pytest.mark.parametrize("save", [tensorkeep.save, tensorkeep.save_async])
@pytest.mark.parametrize("piece", [np.ones(3, np.int8), np.full((2, 3), 0.5)])
def test_a_piece_that_is_not_what_was_asked_for_is_refused(memory_root, save, piece):
    class Remote:
        shape, dtype = (2, 3), np.dtype(np.int8)

        def __getitem__(self, index):
            return piece

    vector = joined(f"{save.__name__}_{piece.dtype}", to_host=lambda _: Remote())
    with pytest.raises(ValueError, match=r"to_host.*int8 \(2, 3\).*gave"):
        save(memory_root, vector())
    assert not tensorkeep.filesystem.exists(memory_root)


def test_a_library_that_can_assign_is_filled_in_place(saved):
    def assign(vector, array):
        vector[:] = array.tolist()

    vector = joined("assignable", assign=assign)
    uri = saved([np.float32([1, 2]), np.ones(0)])
    with pytest.raises(ValueError, match="has shape"):
        load(uri, into=[target := vector([0, 0]), vector([0])])
    assert target == [0, 0]
    assert load(uri, into=[target, vector()])[0] is target
    assert target == [1, 2]


def test_a_library_may_hand_over_its_values_in_pieces(saved):
    values, sizes = np.arange(3 << 20, dtype=np.int32).reshape(3, -1), []

    class Remote:
        shape, dtype = values.shape, values.dtype

        def __getitem__(self, index):
            sizes.append(values[index].nbytes)
            return values[index]

    uri = saved(joined("remote", to_host=lambda _: Remote())())
    assert np.array_equal(load(uri, framework="numpy"), values)
    assert max(sizes) <= 4 << 20
    with pytest.raises(TypeError, match=r"'w'.*to_host.*'listy'.*\blist\b"):
        saved({"w": joined("listy", to_host=list)()})


def test_a_codec_cannot_take_the_place_of_what_is_built_in():
    with pytest.raises(TypeError, match=r"\bint\b.*no codec"):
        tensorkeep.register_codec(int, name="test.int", encode=str, decode=int)
    with pytest.raises(ValueError, match="is built in"):
        tensorkeep.register_codec(Exception, name="torch.Size", encode=str, decode=Exception)


def install(folder, entry_point):
    (folder / "vectors.py").write_text(LIBRARY)
    (info := folder / "vectors-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vectors\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[tensorkeep.runtimes]\nvectors = {entry_point}\n")


def test_a_library_joins_by_an_entry_point(tmp_path):
    install(tmp_path, "vectors:LIBRARY")
    run("import tensorkeep, vectors; tensorkeep.save('it', vectors.Vector([1]))", cwd=tmp_path)
    code = """
        import sys, tensorkeep

        tensorkeep.load("it", framework="numpy")
        assert "vectors" not in sys.modules
        assert type(tensorkeep.load("it")).__name__ == "Vector"
    """
    run(code, cwd=tmp_path)


@pytest.mark.parametrize("entry_point", ["vectors:MISSING", "vectors:Vector"])
def test_a_broken_entry_point_spares_the_other_libraries(tmp_path, entry_point):
    install(tmp_path, entry_point)
    code = """
        import numpy, pytest, tensorkeep, vectors

        with pytest.warns(UserWarning, match="entry point 'vectors' failed") as caught:
            tensorkeep.save("it", numpy.ones(1))
            assert tensorkeep.load("it") == 1
        assert len(caught) == 1
        with pytest.raises(ImportError, match="repair or remove"):
            tensorkeep.load("it", framework="vectors")
    """
    run(code, cwd=tmp_path)

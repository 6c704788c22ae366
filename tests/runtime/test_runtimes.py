"""Finding runtimes: importing no library unasked, and letting any library join."""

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
from tensorkeep.runtime import HostTensor, RuntimeOps, Spec


class Vector(list):
    pass


def to_host(vector):
    return HostTensor(Spec("float64", (len(vector),), __name__), np.array(vector, float))


OPS = RuntimeOps(
    is_tensor=lambda kind: kind is Vector,
    to_host=to_host,
    from_host=lambda array, kind, device: Vector(array.tolist()),
)
"""


def test_a_library_joins_by_registering(saved):
    exec(LIBRARY, library := {"__name__": "vectors"})
    vector = library["Vector"]
    runtime.register("vectors", library["OPS"])
    uri = saved(vector([1, 2]))
    for loaded in (load(uri), load(uri, into=vector([0, 0]))):
        assert (type(loaded), loaded) == (vector, [1, 2])
    assert load(uri, framework="torch").tolist() == [1, 2]
    assert type(load(saved(np.ones(1)), framework="vectors")) is vector
    with pytest.raises(ValueError, match="already a runtime named 'torch'"):
        runtime.register("torch", library["OPS"])


def test_a_library_joins_by_an_entry_point(tmp_path):
    (tmp_path / "vectors.py").write_text(LIBRARY)
    (info := tmp_path / "vectors-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vectors\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tensorkeep.runtimes]\nvectors = vectors:OPS\n")
    run("import tensorkeep, vectors; tensorkeep.save('it', vectors.Vector([1]))", cwd=tmp_path)
    code = """
        import sys, tensorkeep

        tensorkeep.load("it", framework="numpy")
        assert "vectors" not in sys.modules
        assert type(tensorkeep.load("it")).__name__ == "Vector"
    """
    run(code, cwd=tmp_path)

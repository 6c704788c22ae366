import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
ROUND_TRIP = """if True:
    import sys, numpy, tensorkeep
    assert tensorkeep.__file__.startswith(sys.argv[1]), tensorkeep.__file__
    for uri in ("here", "memory://there"):
        tensorkeep.save(uri, {"w": numpy.arange(3)})
        assert tensorkeep.load(uri)["w"].tolist() == [0, 1, 2]
"""


def run(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run("-m", "pip", *arguments, "-q", "--no-deps", "--no-build-isolation", "--no-index")


def build_wheel(folder):
    pip("wheel", PROJECT, "-w", folder)
    [wheel] = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "tensorkeep/py.typed" in names
    assert all(name.startswith("tensorkeep") for name in names)
    return wheel


def git_url(folder):
    if not (PROJECT / ".git").exists():
        pytest.skip("This copy of the project is not a git checkout")
    return f"git+{PROJECT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, pytest.param(git_url, marks=pytest.mark.interop)])
def test_it_installs_and_works_outside_the_checkout(tmp_path, source):
    target = tmp_path / "site"
    pip("install", source(tmp_path), "--target", target)
    guard = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), guard])}
    run("-c", ROUND_TRIP, target, cwd=tmp_path, env=environment)


def test_saving_locally_imports_no_cloud_client_and_no_framework(tmp_path):
    program = f"{ROUND_TRIP}\n    print(*sys.modules)"
    imported = set(run("-c", program, PROJECT, cwd=tmp_path).split())
    heavy = {
        "aiohttp",
        "boto3",
        "fsspec",
        "gcsfs",
        "jax",
        "ml_dtypes",
        "rich",
        "tensorflow",
        "torch",
    }
    assert "tensorkeep.checkpoint.api" in imported
    assert not imported & heavy


def test_the_demo_runs_without_the_hub(tmp_path):
    output = run(PROJECT / "examples" / "demo.py", env=os.environ | {"HF_HOME": str(tmp_path)})
    assert "weights are generated" in output
    assert output.count("loaded, verified") == 2
    assert "gs://" in output

"""Each training example is killed in the middle of a save, and must end as if it had not been."""

import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tensorkeep
from tests.support.trees import assert_same

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "framework",
    ["torch", *(pytest.param(name, marks=pytest.mark.interop) for name in ("jax", "tensorflow"))],
)
def test_a_killed_run_ends_bit_identical(framework, gcs_server, gcs_root, memory_root):
    script = str(EXAMPLES / f"train_{framework}.py")
    command = [sys.executable, script, gcs_root]
    is_saving = threading.Event()
    gcs_server.inject("stall", on="upload", match="40/tensorkeep.manifest", then=is_saving.set)
    with subprocess.Popen(command) as doomed:
        try:
            runpy.run_path(script)["train"](memory_root)
            while not is_saving.wait(0.1):
                assert doomed.poll() is None
        finally:
            doomed.kill()
    assert doomed.returncode == -signal.SIGKILL

    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert output.startswith("Starting after step 20\n")
    resumed, straight = (
        tensorkeep.CheckpointManager(root).restore(framework="numpy")
        for root in (gcs_root, memory_root)
    )
    assert resumed.step == 60
    assert resumed.metrics == straight.metrics
    assert_same(*map(comparable, (resumed.state, straight.state)))


def comparable(state):
    """A torch.Generator has no equality of its own."""
    return {k: v.get_state().numpy() if hasattr(v, "get_state") else v for k, v in state.items()}

"""Writers that really die. A simulated crash leaves files open, and so their room taken."""

import os
import warnings

from tensorkeep.testing import Faults
from tests.support.runs import through

_KILLED = 9


def killed_for_real(root, save, *, nth, slot="commit", path="*.safetensors"):
    """Run `save` in a child that dies, by default with its `nth` shard written and uncommitted."""
    with warnings.catch_warnings(action="ignore"):  # About forking beside other tests' threads.
        child = os.fork()
    if not child:
        try:
            faults = Faults()
            faults.before(lambda _: os._exit(_KILLED), slot=slot, path=path, nth=nth)
            save(through(faults, root))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _KILLED

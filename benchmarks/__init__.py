"""Races against other tools. Each `bench_*` module is one group, with a `main()`."""

import os

from tensorkeep.testing.offline import stay_offline

stay_offline()
os.environ.setdefault("JAX_PLATFORMS", "cpu")

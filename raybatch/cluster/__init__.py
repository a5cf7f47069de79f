"""Where work runs: in this process, or on Ray with its sessions, gangs and submission."""

import gc
import os

# For the environment, before torch is imported. By default its idle threads spin for so long that,
# on a machine with other work to do, they starve the thread that they wait for.
SPIN_LESS = "GOMP_SPINCOUNT", "10000"


def before_torch() -> None:
    """For a process that is ours alone: the command, or one of Ray's workers."""
    os.environ.setdefault(*SPIN_LESS)
    # Imports make millions of objects that live to the end. Collecting takes a third of the time.
    gc.set_threshold(100_000)

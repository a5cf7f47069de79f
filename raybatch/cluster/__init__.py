"""Where work runs: in this process, or on Ray with its sessions, gangs and submission."""

# For the environment, before torch is imported. By default its idle threads spin for so long that,
# on a machine with other work to do, they starve the thread that they wait for.
SPIN_LESS = "GOMP_SPINCOUNT", "10000"

"""What the cluster's nodes have, and what they can see."""

import socket
from collections.abc import Sequence

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybatch import files
from raybatch.cluster.shape import Node
from raybatch.cluster.tasks import fetch
from raybatch.errors import JobError


def live_nodes() -> dict[str, Node]:
    return {
        node["NodeID"]: Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    }


def check_visible(paths: Sequence[str]) -> None:
    """Refuse a path that only the driver can see, before any model loads."""
    looks = [
        _first_unseen.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)
        ).remote(paths)
        for node in live_nodes()
    ]
    for look in looks:
        if problem := fetch(look):
            raise JobError(
                f"{problem}. Corpora, model folders and the output must be where every node "
                "can reach them: on a shared file system, or in S3."
            )


@ray.remote(num_cpus=0)
def _first_unseen(paths: Sequence[str]) -> str | None:
    node = f"The node {socket.gethostname()} ({ray.util.get_node_ip_address()})"
    for path in paths:
        try:
            if not files.exists(path):
                return f"{node} cannot see {path}"
        except OSError as error:
            return f"{node} cannot read {path}: {error}"
    return None

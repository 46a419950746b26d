"""Whether `concurrency` may be advised for a dataset."""

import socket
import subprocess
from typing import Any

from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.thread_safety import refuse_thread_unsafe

_CONVERSATIONS = (socket.socket, subprocess.Popen)


def threads_can_share(dataset: Any) -> bool:
    """It is stricter than `concurrency` itself, since nothing shows whether a bare connection is used under a lock."""
    graph = ObjectGraph({"dataset": dataset})
    try:
        refuse_thread_unsafe(graph, lambda *advice: None)
    except ValueError:
        return False
    return all(node.in_handle or node.is_per_thread for node in graph.instances(_CONVERSATIONS))

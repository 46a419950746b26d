"""Whether `concurrency` would accept a dataset."""

from typing import Any

from resilient_loader.resources.object_graph import ObjectGraph
from resilient_loader.resources.thread_safety import refuse_thread_unsafe


def threads_can_share(dataset: Any) -> bool:
    try:
        refuse_thread_unsafe(ObjectGraph({"dataset": dataset}), lambda *advice: None)
    except ValueError:
        return False
    return True

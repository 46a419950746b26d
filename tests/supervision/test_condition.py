"""What two looks at a process say of the thread that has the sample."""

from resilient_loader.compat.thread_waits import ThreadFacts, Wait
from resilient_loader.supervision.stalls.condition import Activity, Condition, diagnose
from resilient_loader.transport.status import Awaited


def test_a_worker_that_was_stopped_in_a_read_is_not_waiting_for_its_peer():
    look = Activity(0.3, threads={7: ThreadFacts(Wait.PEER, 0.1, 0.2)}, stopped=True)  # 0.1 + 0.2 - 0.1 - 0.2 != 0
    assert diagnose(look, look, 3.0, 7, Awaited.UNKNOWN) is Condition.STOPPED

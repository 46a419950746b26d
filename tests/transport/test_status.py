"""A heartbeat restarts the clock of the thread that gave it, so that it cannot hide another thread's stall."""

from concurrent.futures import ThreadPoolExecutor

from resilient_loader import heartbeat
from resilient_loader.transport.status import StatusPage, set_thread_row


def test_heartbeat_counts_for_its_own_row_or_for_all_if_it_has_none():
    page = StatusPage.private(threads=2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(heartbeat).result()
        assert [state.beats for state in page.thread_states()] == [1, 1]
        thread.submit(set_thread_row, page.status_rows[1]).result()
        thread.submit(heartbeat).result()
        assert [state.beats for state in page.thread_states()] == [1, 2]

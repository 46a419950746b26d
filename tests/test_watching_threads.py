"""The loader looks at threads while they run. Each program here makes the rare moment of a thread switch common."""

import gc
import os
import sys
import threading

import pytest

from resilient_loader.compat import cpython
from tests.support.faults import run_script

COLLECTIONS_SWITCH_THREADS = """
    import gc, sys, time
    from resilient_loader import DataLoader

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0)

    def overwrite_the_stack(a, b, c, d, e, depth):
        return overwrite_the_stack(1, 2, 3, 4, 5, depth - 1) if depth else time.sleep(0)

    class Deep:
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            descend(40)
            overwrite_the_stack(1, 2, 3, 4, 5, 20)
            return index

    gc.callbacks.append(lambda *_: time.sleep(0.0001))  # as a finalizer that closes a file does
    gc.set_threshold(10, 10**6, 10**6)
    loader = DataLoader(Deep(), batch_size=100, num_workers=int(sys.argv[1]), max_restarts=0)
    print(sum(int(batch.sum()) for batch in loader))
"""

TUPLES_BESIDE_WRITES = """
    import sys, time
    from pathlib import Path
    from resilient_loader import DataLoader

    class Writing:
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            Path(f"{index}.bin").write_bytes(b"sample")
            return sum(len(tuple(time.sleep(0) for _ in range(3))) for _ in range(5))

    sys.setswitchinterval(1e-6)
    print(sum(int(batch.sum()) for batch in DataLoader(Writing(), batch_size=100, num_workers=1, concurrency=8)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_stacks_are_sampled_safely_while_collections_switch_threads(tmp_path, workers):
    assert run_script(tmp_path, COLLECTIONS_SWITCH_THREADS, workers) == (f"{sum(range(10_000))}\n", "")


@pytest.mark.slow
def test_following_a_written_file_leaves_other_threads_unfinished_tuples_alone(tmp_path):
    assert run_script(tmp_path, TUPLES_BESIDE_WRITES)[0] == "15000\n"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="collections begin only between bytecodes")
class TestPausedCollector:
    def test_it_stays_paused_until_the_last_thread_is_done(self):
        has_entered, may_leave = threading.Event(), threading.Event()

        def look():
            with cpython.thread_frames():
                has_entered.set()
                may_leave.wait(20)

        with cpython.thread_frames():
            (other := threading.Thread(target=look)).start()
            assert has_entered.wait(20)
        was_enabled = gc.isenabled()
        may_leave.set()
        other.join()
        assert (was_enabled, gc.isenabled()) == (False, True)

    def test_a_child_that_is_forked_meanwhile_collects(self):
        with cpython.thread_frames():
            if not (pid := os.fork()):
                os._exit(0 if gc.isenabled() else 1)
        assert os.waitpid(pid, 0)[1] == 0

    def test_a_job_that_collects_by_hand_goes_on_doing_so(self):
        gc.disable()
        try:
            with cpython.thread_frames():
                pass
            assert not gc.isenabled()
        finally:
            gc.enable()

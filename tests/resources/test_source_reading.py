"""A retry reads the source of the failed frames, and under `concurrency` several threads do so at once."""

import argparse
import gc
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

from resilient_loader.recovery.effects import unseen_writes


def test_threads_can_read_source_together_while_collections_let_them_take_turns():
    source = inspect.getsource(argparse)
    expected = len(unseen_writes._parse(source))
    gc.callbacks.append(let_others_run := lambda *_: time.sleep(0.0001))

    def count_functions(depth, edit):
        return count_functions(depth - 1, edit) if depth else len(unseen_writes._parse(source + "\n" * edit))

    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(count_functions, range(1, 9), range(1, 9))) == [expected] * 8
    finally:
        gc.callbacks.remove(let_others_run)

"""Run a test's body as a user who is not root, to whom the kernel's limits apply."""

import multiprocessing
import os
import resource
import tempfile

from resilient_loader import DataLoader

NOBODY = 65534


def run_unprivileged(body, max_open_files):
    """Call `body` in a child process, which fails the test if it raises."""

    def run():
        list(DataLoader(range(2), num_workers=1))  # This imports all that is needed, while it can still be read.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
        if os.getuid() == 0:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            tempfile.tempdir = "/tmp"
            multiprocessing.current_process()._config.pop("tempdir", None)
        body()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        process.join(120)
        assert process.exitcode == 0
    finally:
        process.kill()
        process.join()

"""Hear of forks, and start a process although the kernel refuses one while memory or process ids are short."""

import errno
import os
from typing import Any

import tenacity

register_at_fork = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows has no forks.


def _is_refused(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EAGAIN)


def start(process: Any) -> None:
    """It tries for about half a minute."""
    waits, attempts = tenacity.wait_exponential(0.05, max=8), tenacity.stop_after_attempt(11)
    tenacity.Retrying(retry=tenacity.retry_if_exception(_is_refused), wait=waits, stop=attempts, reraise=True)(
        process.start
    )

"""How far ahead of the training loop the threads of `concurrency` may fetch."""

_WINDOWS = 4  # the samples asked for in advance, as a multiple of those in flight
_BULK_SAMPLES = 1024


def batches_ahead(concurrency: int, batch_size: int, *, in_bulk: bool) -> int:
    """Enough to keep every thread going while one batch waits for a retry.

    With `in_bulk`, each thread reads a whole batch. Some are left idle if their batches would take much memory.
    """
    usual = -(-_WINDOWS * concurrency // batch_size)
    return 1 + (max(usual, min(concurrency, _BULK_SAMPLES // batch_size)) if in_bulk else usual)

"""`sync_ranks`: the ranks agree, through the process group's store, on which batches all of them have.

A rank offers each batch as soon as it knows that it has it, by adding one to that batch's count. Whoever completes a
count raises the number of agreed batches. A rank that has no more says where it has ended. A thread does all of that,
so a step waits only if another rank has yet to offer its batch.
"""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any

import torch.distributed

from resilient_loader.compat.torch_internals import default_store
from resilient_loader.reporting import log

_FIRST_POLL, _LAST_POLL = 0.0002, 0.02  # seconds
_BEAT_SECONDS = 1.0
_DEAD_SECONDS = 60.0  # without a beat, unless the store's timeout is shorter

_epochs = itertools.count()  # Every rank begins the same ones, in the same order.


class RankSync:
    """One epoch. Its methods are for the training loop's thread."""

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._prefix = f"resilient_loader/{next(_epochs)}/"
        self.offered = self.taken = self._agreed = 0
        self.has_ended = False  # This rank offers no more.
        self._is_cut = self._is_closed = False
        self._error: Exception | None = None
        self._changed = threading.Condition()
        self._beats: dict[int, tuple[int, float]] = {}  # by rank: its count, and for how long that has stood still
        self._thread = threading.Thread(target=self._run, name="resilient_loader.ranks", daemon=True)
        self._thread.start()

    @classmethod
    def if_distributed(cls) -> RankSync | None:
        if (store := default_store()) is None or (world_size := torch.distributed.get_world_size()) == 1:
            return None
        return cls(store, torch.distributed.get_rank(), world_size)

    def offer(self, count: int, *, is_all: bool = False) -> None:
        """This rank has so many batches, or more."""
        with self._changed:
            if not self.has_ended:
                self.offered, self.has_ended = count, is_all
                self._changed.notify_all()

    def take(self, length: int | None) -> bool:
        """Whether every rank has the next batch. `length` is this rank's number of batches, if that is known."""
        with self._changed:
            if self.taken < self.offered:
                self._changed.wait_for(lambda: self._agreed > self.taken or self._is_cut or self._error)
            if self._agreed > self.taken and not self._is_closed:
                self.taken += 1
                return True
            if self._error and self.taken < self.offered:
                raise RuntimeError(f"sync_ranks cannot tell whether the epoch goes on: {self._error}") from self._error
        if self.taken < self.offered and not self._is_closed:
            left = (
                f"at least {self.offered - self.taken}"
                if length is None and not self.has_ended
                else (length or self.offered) - self.taken
            )
            log(f"the epoch ends with another rank's, after {self.taken} batches. This rank had {left} left")
        self.close()
        return False

    def close(self) -> None:
        """If the loop has been left early, the other ranks end after the batches that this one has offered."""
        with self._changed:
            self.has_ended = self._is_closed = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(_DEAD_SECONDS)

    def _add(self, key: str, amount: int = 0) -> int:
        """Unlike `get`, this never waits for a key."""
        return int(self._store.add(self._prefix + key, amount))

    def _run(self) -> None:
        try:
            self._agree()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _agree(self) -> None:
        sent, has_sent_end, pause, beaten_at = 0, False, _FIRST_POLL, -_BEAT_SECONDS
        while not self._is_cut:
            with self._changed:
                offered, has_ended, is_closed = self.offered, self.has_ended, self._is_closed
            for batch in range(sent, offered):
                if self._add(f"count/{batch}", 1) == self._world_size:
                    self._add("agreed", 1)
                    self._store.delete_key(f"{self._prefix}count/{batch}")
                sent, pause = batch + 1, _FIRST_POLL
            if has_ended and not has_sent_end:
                has_sent_end = bool(self._add(f"end/{offered}", 1))
            if is_closed:
                return
            agreed = self._add("agreed") if self._agreed < sent else self._agreed
            is_cut = agreed < sent and self._store.check([f"{self._prefix}end/{agreed}"])
            if time.monotonic() - beaten_at >= _BEAT_SECONDS:
                beaten_at = time.monotonic()
                self._beat(is_waiting=agreed == self._agreed < sent and pause == _LAST_POLL)
            with self._changed:
                self._agreed, self._is_cut = agreed, is_cut
                self._changed.notify_all()
                if (offered, has_ended, is_closed) == (self.offered, self.has_ended, self._is_closed) and not is_cut:
                    self._changed.wait(pause if agreed < sent else _BEAT_SECONDS)
            pause = min(2 * pause, _LAST_POLL)

    def _beat(self, *, is_waiting: bool) -> None:
        """A rank that has yet to begin the epoch may take as long as the process group allows."""
        self._add(f"beat/{self._rank}", 1)
        if not is_waiting or self._agreed > self.taken:
            self._beats.clear()
            return
        timeout = self._store.timeout.total_seconds()
        for rank in range(self._world_size):
            beats, (before, seconds) = self._add(f"beat/{rank}"), self._beats.get(rank, (-1, 0.0))
            self._beats[rank] = beats, (seconds := seconds + _BEAT_SECONDS if beats == before else 0.0)
            if seconds >= (min(timeout, _DEAD_SECONDS) if beats else timeout):
                raise TimeoutError(
                    f"rank {rank} has {'given no sign of life' if beats else 'not begun it'} for {seconds:.0f} s"
                )

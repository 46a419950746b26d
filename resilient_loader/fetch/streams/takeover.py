"""Give a new process's dataset what the epochs have left that ran in another process."""

from __future__ import annotations

from resilient_loader import random_state
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.fetch.streams import missing_edits
from resilient_loader.fetch.streams.live_stream import LiveStream
from resilient_loader.fetch.streams.reader import Outcome, StreamSource
from resilient_loader.fetch.streams.retries import StreamRetries
from resilient_loader.recovery.change_kinds import How, uncarried
from resilient_loader.transport.worker_state import WorkerState


class Takeover:
    """It loads what has been carried. If the stream has more state than that, it replays the inherited epoch."""

    def __init__(self, stream: LiveStream, retries: StreamRetries, source: StreamSource, config: FetchConfig) -> None:
        self._stream, self._retries, self._config = stream, retries, config
        self._dataset_state, self._holdings = source.dataset_state, source.dataset_state.holdings

    def become_as_at_start(self) -> None:
        """In a new process, whose dataset has not been iterated."""
        if (stream := self._stream).at_start is None:
            start = stream.inherited if stream.restarts and stream.inherited else stream.snapshots.start.point
            # With no batch to replay, only opening the stream can show that an iterator does not outlast its epoch.
            probes = not stream.progress.batches and bool(uncarried(start.carried, How.USED_UP))
            self._retries.run(lambda: stream.way_back.load(start.carried, probes=probes))
            stream.at_start = stream.take_snapshot()

    def finish_inherited_epoch(self, state: WorkerState) -> None:
        """Leave the dataset as another process's last epoch did, since the next one may go on from there."""
        stream, may_replay = self._stream, state.epoch_start is not None and not self._config.may_lose_items
        must_replay = may_replay and bool(uncarried(state.carried, How.REPEATEDLY, How.ALTERED))
        has_state = state.latest is not None and not stream.restarts
        if not must_replay:
            must_replay = not self._retries.run(lambda: stream.way_back.load(state.carried, lasts=True)) and may_replay
        # Through shared memory, `set_epoch` may have changed the stream since its state was taken.
        is_checked = must_replay and not (has_state and (self._holdings.view.shared or self._holdings.view.shares))
        if must_replay or has_state:
            self.become_as_at_start()
            with random_state.preserved(), self._holdings.as_the_script_had_set(stream.snapshots.start.point.carried):
                self._retries.run(lambda: stream.run_to_the_end(is_checked=is_checked))
            stream.way_back.load_the_rest(state.carried, has_made_all=is_checked)
        self._dataset_state.may_lack_edits = may_replay and not is_checked
        self._holdings.adopt(state.carried)
        stream.inherited = None

    def advance_without_edits(self) -> Outcome:
        outcome = self._retries.with_a_control(self._stream.advance)
        if self._stream.at_start:
            missing_edits.refuse_new(self._holdings, self._stream.at_start)
        return outcome

"""Give a fetcher its `Mender`, and tell the user of each mend as of any other retry."""

from __future__ import annotations

from collections.abc import Callable

from resilient_loader.downloads.mender import Hosts, Mender
from resilient_loader.errors import describe
from resilient_loader.fetch.batch import BatchRequest, WorkLabel, stream_label
from resilient_loader.fetch.config import FetchConfig
from resilient_loader.transport.exceptions import pack_error
from resilient_loader.transport.messages import Report, SampleFailure
from resilient_loader.transport.status import StatusPage


def retry_report(label: WorkLabel, error: BaseException, attempt: int, limit: int, delay: float) -> SampleFailure:
    message = f"{label.name} failed (attempt {attempt} of {limit}), trying again in {delay:.2f} s: {describe(error)}"
    return SampleFailure(message, label.packed_index(), pack_error(error), delay=delay)


class Labels:
    """Names the work that the calling thread is doing."""

    def __init__(self, status: StatusPage, *, is_stream: bool) -> None:
        self.stamp, self._is_stream = status.stamp, is_stream
        self.requests: dict[int, BatchRequest] = {}  # those in hand

    def label(self) -> WorkLabel:
        task, position = self.stamp()
        if self._is_stream:
            return stream_label(position) if position >= 0 else WorkLabel("the stream")
        return request.label(position) if (request := self.requests.get(task)) else WorkLabel("the dataset")


def make_mender(hosts: Hosts, config: FetchConfig, labels: Labels, report: Callable[[Report], None]) -> Mender:
    def announce(download: str, error: BaseException, attempt: int, delay: float) -> None:
        name, index = labels.label()
        report(retry_report(WorkLabel(f"{download}, for {name},", index), error, attempt, limit, delay))

    limit = config.options.max_attempts
    hosts.handles_own_errors |= config.handles_own_errors
    return Mender(hosts, config.options, labels.stamp, announce, report, is_stream=config.is_stream)

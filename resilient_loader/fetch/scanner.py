"""How `check` takes part in the pipeline: it supplies the fetchers, if the `FetchConfig` has a scanner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from resilient_loader.fetch.fetcher import Fetcher

Serialize = Callable[[Any], Any]


class Scanner(Protocol):
    """Its fetchers return what they have found out about a batch, in the place of that batch. It must pickle."""

    def map_fetcher(self, *parts: Any, in_bulk: bool) -> Fetcher:
        """`parts` are the arguments of `MapFetcher`."""

    def stream_fetcher(self, make: Callable[[Any, Serialize], Fetcher], source: Any, serialize: Serialize) -> Fetcher:
        """`make` builds the usual fetcher from a `StreamSource`."""

    def outcome_of(self, answer: object) -> object:
        """For comparing launchers: the error that an answer tells of, or something that is alike for alike batches."""

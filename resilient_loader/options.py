"""The keywords that torch's loader lacks. Each one's default, check and help text are in `Options`."""

from __future__ import annotations

import math
import numbers
import textwrap
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from resilient_loader.events import Event

StreamRecovery = Literal["exact", "approximate", "restart"]
OnError = Literal["raise", "replace", "skip"]
RetryOn = type[BaseException] | Collection[type[BaseException]] | Callable[[BaseException], bool]
WatchdogTimeout = float | Literal["auto"] | None
MemoryLimit = float | Literal["auto"] | None
Concurrency = int | Literal["auto"]

AUTO_SECONDS = 60.0
MAX_CONCURRENCY, MAX_AUTO_CONCURRENCY = 1024, 64


class OptionSpec(NamedTuple):
    """What the constructor's docstring, `install()` and the command line need to know of an option."""

    default: Any
    check: Callable[[str, Any], None]  # Takes the name and a value, and raises TypeError or ValueError.
    help: str
    metavar: str | None  # The name of its value on the command line. Without one, no flag takes a value for it.


def _option(default: Any, check: Callable[[str, Any], None], help: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(default, check, help, metavar)})


def check_number(name: str, value: Any, least: float, most: float = math.inf, whole: bool = False) -> None:
    kind = "an integer" if whole else "a number"
    wanted = f"{kind} of at least {least}" if most == math.inf else f"{kind} from {least} to {most}"
    _require(_is_number(value, whole), TypeError, name, wanted, value)
    _require(least <= value <= most and math.isfinite(value), ValueError, name, wanted, value)


def _require(holds: bool, error: type[Exception], name: str, wanted: str, value: object) -> None:
    if not holds:
        raise error(f"{name} must be {wanted}, but got {value!r}")


def _is_number(value: object, whole: bool = False) -> bool:
    return isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)


def _is_list(value: object) -> bool:
    """Any sequence or set will do, since a configuration library such as OmegaConf has its own. Text will not."""
    return isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | bytearray)


def _check_callback(name: str, value: object) -> None:
    _require(value is None or callable(value), TypeError, name, "a callable or None", value)


def _check_bool(name: str, value: object) -> None:
    _require(isinstance(value, bool), TypeError, name, "True or False", value)


def _check_memory_limit(name: str, value: object) -> None:
    if value not in (None, "auto"):
        check_number(name, value, least=1)


def _check_timeout(name: str, value: Any) -> None:
    if value not in (None, "auto"):
        wanted = 'a positive number of seconds, "auto" or None'
        _require(not isinstance(value, str), ValueError, name, wanted, value)
        _require(_is_number(value), TypeError, name, wanted, value)
        _require(0 < float(value) < math.inf, ValueError, name, wanted, value)


def _check_concurrency(name: str, value: Any) -> None:
    wanted = f'an integer from 1 to {MAX_CONCURRENCY}, or "auto"'
    _require(isinstance(value, str) or _is_number(value, whole=True), TypeError, name, wanted, value)
    _require(
        value == "auto" if isinstance(value, str) else 1 <= value <= MAX_CONCURRENCY, ValueError, name, wanted, value
    )


def _check_stream_recovery(name: str, value: object) -> None:
    _require(value in get_args(StreamRecovery), ValueError, name, '"exact", "approximate" or "restart"', value)


def _check_on_error(name: str, value: object) -> None:
    _require(value in get_args(OnError), ValueError, name, '"raise", "replace" or "skip"', value)


def _check_retry_on(name: str, value: Any) -> None:
    is_predicate = callable(value) and not isinstance(value, type)
    types = value if _is_list(value) else (value,)
    holds = is_predicate or all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in types)
    _require(holds, TypeError, name, "exception types, or a predicate", value)


def _is_address(item: object) -> bool:
    return isinstance(item, Sequence) and len(item) == 2 and isinstance(item[0], str) and _is_number(item[1], True)


def _check_keep_shared(name: str, value: Any) -> None:
    holds = _is_list(value) and all(hasattr(item, "fileno") or _is_address(item) for item in value)
    _require(holds, TypeError, name, "a list of files, sockets or (host, port) pairs", value)


@dataclass(frozen=True)
class Options:
    """A loader's own keywords, checked. Each iterator reads them anew from the loader's attributes.

    A new option also goes into the signature of `ResilientDataLoader` and the table in docs/options.md, which
    tests/test_options.py holds to this class.
    """

    reinit_fn: Callable[[Any], object] | None = _option(
        None,
        _check_callback,
        "Called with the dataset in each new worker, before `worker_init_fn`, and before every retry.",
    )
    isolate: bool = _option(True, _check_bool, "Give each forked worker its own file offsets and connections.")
    keep_shared: Collection[Any] = _option(
        (), _check_keep_shared, "Files, sockets or `(host, port)` pairs that isolation leaves alone."
    )
    max_attempts: int = _option(
        15, partial(check_number, least=1, whole=True), "Tries for one sample, the first included.", metavar="N"
    )
    backoff: float = _option(
        0.05,
        partial(check_number, least=0),
        "Seconds before the first retry, doubled for each further one.",
        metavar="SECONDS",
    )
    max_backoff: float = _option(
        30,
        partial(check_number, least=0),
        "The longest wait. One that a server asks for may be 20 times as long.",
        metavar="SECONDS",
    )
    retry_on: RetryOn = _option(
        (), _check_retry_on, "Exception types, or a predicate, to retry besides those that `is_transient` accepts."
    )
    verify: bool = _option(
        True,
        _check_bool,
        "Check each retry, new worker and resume, and raise if its data may be wrong. False vouches that a sample can "
        "be fetched again.",
    )
    watchdog_timeout: WatchdogTimeout = _option(
        "auto",
        _check_timeout,
        'Seconds that one call into user code may take. "auto" tells a hang from slow work by what the call waits for. '
        "None turns the watchdog off.",
        metavar="SECONDS",
    )
    max_restarts: int = _option(
        3, partial(check_number, least=0, whole=True), "Worker replacements for one piece of work.", metavar="N"
    )
    max_worker_memory: MemoryLimit = _option(
        "auto",
        _check_memory_limit,
        "Bytes of private memory, as in 4e9, past which a worker is replaced between batches. "
        '"auto" replaces the one that has grown most when memory is nearly gone. None never does.',
        metavar="BYTES",
    )
    on_error: OnError = _option(
        "raise",
        _check_on_error,
        'For a sample that cannot be had: "raise", "replace" it with another of this epoch, or "skip" it.',
        metavar="WHAT",
    )
    max_failure_rate: float = _option(
        0.01,
        partial(check_number, least=0, most=1),
        "Raise all the same once an epoch has lost over 10 samples, and more than this share beyond reasonable doubt.",
        metavar="SHARE",
    )
    stream_recovery: StreamRecovery = _option(
        "exact",
        _check_stream_recovery,
        'How a stream goes on after a fault or a checkpoint: "exact" gives the same samples or raises, "approximate" '
        'trusts its latest state, and "restart" begins it anew.',
        metavar="HOW",
    )
    concurrency: Concurrency = _option(
        1,
        _check_concurrency,
        'Samples in flight at once in each worker, on threads, or "auto" to find the number. For map-style datasets.',
        metavar="N",
    )
    hedge: bool = _option(
        False,
        _check_bool,
        "Under `concurrency`, fetch a sample a second time if it is far slower than its peers. The first answer wins.",
    )
    sync_ranks: bool = _option(False, _check_bool, "End every rank's epoch when the shortest ends.")
    on_event: Callable[[Event], object] | None = _option(
        None,
        _check_callback,
        "Called on the training loop's thread with an `Event` for each retry, stall, restart, hedge and lost sample.",
    )

    def __post_init__(self) -> None:
        for name, spec in OPTIONS.items():
            if (value := getattr(self, name)) is not spec.default:
                spec.check(name, value)
        shared = tuple(tuple(item) if _is_address(item) else item for item in self.keep_shared)
        object.__setattr__(self, "keep_shared", shared)

    @property
    def max_concurrency(self) -> int:
        return MAX_AUTO_CONCURRENCY if self.concurrency == "auto" else self.concurrency

    @property
    def stall_seconds(self) -> float | None:
        return AUTO_SECONDS if self.watchdog_timeout == "auto" else self.watchdog_timeout

    @property
    def silent_seconds(self) -> float | None:
        """For which a download may be silent at first."""
        return None if self.watchdog_timeout is None else AUTO_SECONDS / 12

    def without_threads(self) -> Options:
        return replace(self, concurrency=1, hedge=False)

    @classmethod
    def of(cls, loader: object) -> Options:
        """A loader that an earlier release has pickled lacks the newer options."""
        return cls(**{name: getattr(loader, name) for name in OPTIONS if hasattr(loader, name)})


OPTIONS: dict[str, OptionSpec] = {option.name: option.metadata["spec"] for option in fields(Options)}


def describe_options(indent: int) -> str:
    """The entries of a docstring's Args section."""
    wrapper = textwrap.TextWrapper(100, initial_indent=" " * indent, subsequent_indent=" " * (indent + 4))
    return "\n".join(wrapper.fill(f"{name}: {spec.help}") for name, spec in OPTIONS.items())

"""The errors that the loader raises by itself. All are RuntimeErrors, as torch's own are."""

from resilient_loader.scrubbing import printable, scrub


class WorkerError(RuntimeError):
    """A worker died or stalled, and replacing it did not help."""


class ResourceError(RuntimeError):
    """Something that the dataset holds cannot be used in a worker."""


class StateWouldBeLost(ValueError):
    """Going on without a part of a saved state would give other samples, so no integration may drop that state."""


class ReplayError(RuntimeError):
    """A stream cannot be brought back to where it was."""


def annotate(error: BaseException, note: str) -> None:
    """Like `error.add_note(note)`, but it works on Python 3.10 and on frozen classes, and adds no note twice."""
    note = printable(note)
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def describe(error: BaseException) -> str:
    """The type and the start of the message, on one line."""
    try:
        text = " ".join(str(error).split())
    except Exception:
        text = ""
    return f"{type(error).__name__}: {_shorten(text, 500)}" if text else type(error).__name__


def name_index(index: object) -> str:
    """A sample's index as messages show it, shortened if it is long."""
    text = repr(index) if isinstance(index, str) else str(index)
    return f"index {_shorten(text, 200)}"


def _shorten(text: str, length: int) -> str:
    if len(text) > length:
        text = scrub(text)  # A password that has been cut off from its "@" could not be recognised later.
    return printable(text if len(text) <= length else text[:length] + "...")

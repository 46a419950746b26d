"""Say what went wrong with a sample, and which failures have one cause."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Literal

from resilient_loader.errors import WorkerError, describe
from resilient_loader.integrations.patching import is_in_package
from resilient_loader.recovery.effects.opened import data_files
from resilient_loader.transport.exceptions import RemoteTraceback

FailureKind = Literal["raised", "crashed", "hung", "collate"]

_NAMED_VARIABLES = 3
_MAX_LINKS = 8  # A chain of causes may be a loop.
_WORKERS_END = re.compile(r"DataLoader worker \d+ (.*?),? (?:on|while|in|before) (?:index|the|its|[a-z]+ing|idle)\b")
# What tells one sample's message from another's: a quotation, a path or a file's name, and a number.
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|(?<!\S)\S*(?:[/\\]|\w\.\w)\S*|\b(?!\w{33})\w*\d\w*""")
_NUMBERS = re.compile(r"(?<=shape )\[[^]]*\]|(?<=not )\[[^]]*\]|(?<!code) \d[\d.]*")
_STATUS = re.compile(r"(?:^|HTTP Error |Errno |status |\()(\d{1,3})(?=[\]):]| [A-Z])")


def classify(error: BaseException, in_collate: str) -> tuple[FailureKind, str]:
    """The kind of failure, and its cause in one line. For a failure of `collate_fn`, that is `in_collate`."""
    if in_collate:
        return "collate", in_collate
    if isinstance(error, WorkerError) and (match := _WORKERS_END.match(str(error))):
        if "no progress" in match[1]:
            return "hung", f"the worker {match[1]}"
        return "crashed", f"the worker {match[1].partition(' (last known size')[0]}"
    # MONAI, for one, wraps every error of a transform in the same words.
    text, first = describe(error), describe(_first_cause(error))
    return "raised", text if first.partition(": ")[2] in text else f"{text}, caused by {first}"


def gist(cause: str) -> object:
    """What is alike for the samples of one cause. An error's type, its errno and its HTTP status are a part of it."""
    title, _, text = cause.partition(": ")
    if not title.isidentifier():  # The words are the check's own.
        return _NUMBERS.sub("", cause)
    return title, _PARTICULARS.sub("", text), *_STATUS.findall(text)[:1]


def files_in_variables(error: BaseException, opened: Sequence[Any]) -> str:
    """Such as ", with path='/data/7.jpg'", for files that are not among those `opened`.

    Nothing sees C code open a file, as `cv2.imread` and h5py do. But the calls that failed mostly still hold its path.
    """
    variables: dict[str, str] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name != "<module>" and not is_in_package(frame, "resilient_loader"):
            for name, value in frame.f_locals.items():
                if issubclass(type(value), str | PurePath) and (found := data_files([value])):
                    variables.setdefault(found[0], name)
    known = {os.path.abspath(os.fsdecode(path)) for path in opened}
    words = [f"{name}={path!r}" for path, name in variables.items() if path not in known]
    return f", with {', '.join(words[:_NAMED_VARIABLES])}" if words else ""


def _first_cause(error: BaseException) -> BaseException:
    for _ in range(_MAX_LINKS):
        cause = error.__cause__.reason if isinstance(error.__cause__, RemoteTraceback) else error.__cause__
        error = error if cause is None else cause
    return error

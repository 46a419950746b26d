"""Clients whose requests are made in C, C++ or Rust, most of them by libcurl. Only the message shows the fault."""

import ctypes
import errno
import re
import sys
from collections.abc import Callable
from typing import Any

from resilient_loader.retry.causes import get_path
from resilient_loader.retry.clients import aws
from resilient_loader.retry.clients.base import (
    TRANSIENT,
    UNKNOWN,
    Client,
    Verdict,
    transient_if,
    transient_if_says,
    unless_bad_tls_setup,
)
from resilient_loader.retry.clients.stdlib import by_errno

# No DNS answer (5, 6), refused (7), HTTP/2 (16, 92), short body (18), timeout (28), handshake (35), lost (52, 55, 56).
CURL_CODES = {5, 6, 7, 16, 18, 28, 35, 52, 55, 56, 92}
_URL = re.compile(r"(?!file:)\w+://")

_by_curls_status = transient_if_says(r"The requested URL returned error: (\d{3})")
# GDAL gives curl's message without its code. For S3 it gives the server's message, or else its code.
_gdal_error = transient_if_says(
    r"HTTP (?:response|error) code(?: on \S+|)\s?: (\d{3})"
    r"|CURL error: .*(?:Empty reply|(?:Recv|Send) failure|Failed to connect|Could(?:n't| not) (?:connect|resolve)"
    r"|[Tt]imed out|[Tt]imeout|too slow|transfer closed|bytes missing|Connection reset|SSL_read|SSL_ERROR_SYSCALL"
    r"|unexpected eof|HTTP/2 stream)"
    rf"|^(?:{'|'.join(sorted(aws.CODES))})(?::|$)"
    r"|Please reduce your request rate|We encountered an internal error"
)
# These are the words of Rust's object_store, on which obstore and polars are built.
_OBJECT_STORE_FAULT = (
    r"non-2xx status code: (\d{3})|HttpError \{\s*kind: (?:Connect|Request|Timeout|Interrupted)"
    r"|error sending request|request or response body error"
)
_polars_error = transient_if_says(rf"Generic \w+ error: .*?(?:{_OBJECT_STORE_FAULT})")


def _by_curl_code(
    pattern: str, otherwise: Callable[[Any], Verdict] = lambda error: UNKNOWN
) -> Callable[[Any], Verdict]:
    """A rule for a message in which `pattern` captures curl's code."""

    def rule(error: BaseException) -> Verdict:
        if match := re.search(pattern, str(error), re.DOTALL):
            return unless_bad_tls_setup(error) if int(match[1]) in CURL_CODES else UNKNOWN
        return otherwise(error)

    return rule


def _pycurl_error(error: BaseException) -> Verdict:
    return unless_bad_tls_setup(error) if error.args[0] in CURL_CODES else _by_curls_status(error)


def _cut_shard(error: BaseException) -> Verdict:
    """webdataset may meet the end of a cut shard just before curl exits. It appends its pipe to `args`."""
    for arg in error.args:
        if "curl" in str(get_path(arg, "proc", "args")):
            return transient_if(arg.proc.wait(timeout=1) in CURL_CODES)
    return UNKNOWN


def _ffmpeg_ran_dry(error: Any) -> Verdict:
    """FFmpeg says EIO or EOF both for a lost connection and for a file that was cut short."""
    return transient_if(_URL.match(error.filename))


def _ffmpeg_os_error(error: Any) -> Verdict:
    return _ffmpeg_ran_dry(error) if error.errno == errno.EIO else by_errno(error)


def _clear_gdals_cache() -> None:
    """GDAL remembers that a URL has failed. rasterio 1.4 does not wrap this call, but its extensions link to it."""
    ctypes.CDLL(sys.modules["rasterio._base"].__file__).VSICurlClearCache()


CLIENTS = (
    Client("pycurl", {"error": _pycurl_error}, reconnects_unseen=True),
    Client(
        "webdataset",
        borrowed={
            "builtins.OSError": _by_curl_code(r"\bcurl\b.*: exit (\d+) \(read\)"),
            "tarfile.ReadError": _cut_shard,
        },
        reconnects_unseen=True,
    ),
    Client(
        "pyarrow",
        borrowed={
            "builtins.OSError": _by_curl_code(
                r"AWS Error NETWORK_CONNECTION.*curlCode: (\d+)",
                otherwise=transient_if_says(
                    r"AWS Error (?:UNKNOWN \(HTTP status (\d{3})\)|NETWORK_CONNECTION|INTERNAL_FAILURE|SLOW_DOWN"
                    r"|SERVICE_UNAVAILABLE|THROTTLING|REQUEST_TIMEOUT)"
                ),
            )
        },
        reconnects_unseen=True,
    ),
    Client(
        "tensorstore",
        borrowed={
            "builtins.ValueError": _by_curl_code(
                r"\[curl_code='(\d+)'\]",
                otherwise=transient_if_says(
                    r"All \d+ retry attempts failed|\[(?:HTTP code |http_response_code=')(\d{3})"
                ),
            )
        },
        reconnects_unseen=True,
    ),
    Client("obstore", {"GenericError": transient_if_says(_OBJECT_STORE_FAULT)}, reconnects_unseen=True),
    Client(
        "polars",
        borrowed={"builtins.ConnectionError": _polars_error, "builtins.OSError": _polars_error},
        reconnects_unseen=True,
    ),
    Client(
        "rasterio",
        {"CPLE_BaseError": _gdal_error, "RasterioIOError": _gdal_error},
        reconnects_unseen=True,
        forget_failures=_clear_gdals_cache,
    ),
    Client(
        "av",
        {
            "ConnectionRefusedError": TRANSIENT,
            "EOFError": _ffmpeg_ran_dry,
            "HTTPServerError": TRANSIENT,
            "HTTPTooManyRequestsError": TRANSIENT,
            "OSError": _ffmpeg_os_error,
        },
        reconnects_unseen=True,
    ),
)

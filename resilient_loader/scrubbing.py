"""Make a text fit for a log, in linear time. A presigned URL's query is as secret as a password."""

import re

_WORD = re.compile(r"\S+")
_HOST_AND_PORT = re.compile(r"(?:[\w-]+\.[\w.-]+|localhost|\[[\w:.]+\]):\d+")
# What follows the colon is no port. Python's own errors cut a long text off, and the "@" with it.
_CUT_OFF_PASSWORD = re.compile(r"[\w.%+-]*:(?!\d{1,5}\b|[:,.;'\")]*$)")
_PARAMETER = re.compile(r"[?&][\w%.\[\]-]+=")
# A quote in a query ends it only where it could close a string.
_CLOSING_QUOTE = re.compile(r"""['"](?=[,:;)\]}>]|\.?$)""")
# requests, httpx and http.client quote a header that they refuse, as they do a token with its file's newline.
_HEADER_VALUE = re.compile(r"""(header value:? )b?(['"])(?:\\.|(?!\2).)*\2?""")
_HEADER_PART = re.compile(r"(Header part) \(.*?(?= must be|$)", re.MULTILINE)
_TOKEN = re.compile(r"\b(Bearer) [\w.~+/=-]{8,}")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """A terminal would obey these characters. Tabs and newlines stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def scrub(text: str) -> str:
    """Take out URLs' credentials, queries and fragments, and headers' values, and escape control characters."""
    text = _HEADER_PART.sub(r"\1 ...", _HEADER_VALUE.sub(r"\1'...'", text))
    text = printable(_TOKEN.sub(r"\1 ...", text))
    return "\n".join(map(_scrub_line, text.split("\n"))) if any(mark in text for mark in "?@/") else text


def _scrub_line(line: str) -> str:
    after_query = False

    def scrub_word(match: re.Match[str]) -> str:
        nonlocal after_query
        first, *urls = match[0].split("://")
        word = "://".join([first, *map(_without_credentials, urls)])
        if "?" not in word and not (urls and "#" in word) and not (after_query and "&" in word):
            return word
        pieces = []
        for piece in _split_before_closing_quotes(word):
            start = _query_start(piece, after_query)
            after_query |= start < len(piece)
            pieces.append(piece[:start])
        return "".join(pieces)

    return _WORD.sub(scrub_word, line)


def _without_credentials(rest: str) -> str:
    """`rest` follows a "://". A password may have a slash in it, and a path may have an "@"."""
    authority = rest.partition("/")[0]
    has_password = ":" in authority.partition("@")[0] and not _HOST_AND_PORT.fullmatch(authority)
    end = len(rest) if has_password else len(authority)
    if (at := rest.find("@", 0, end)) < 0:
        return "..." if _CUT_OFF_PASSWORD.match(rest) else rest
    # An "@" in the query must not be taken for the end of the credentials, or the rest of the query would be left.
    query = _PARAMETER.search(rest, at, end)
    return rest[rest.rfind("@", 0, query.start() if query else end) + 1 :]


def _split_before_closing_quotes(word: str) -> list[str]:
    starts = [0, *(quote.start() for quote in _CLOSING_QUOTE.finditer(word))]
    return [word[start:end] for start, end in zip(starts, [*starts[1:], len(word)], strict=True)]


def _query_start(piece: str, after_query: bool) -> int:
    """Where the query begins, or the length of `piece`. A space may have cut it off from its path or its start."""
    starts = [found.start() for found in _PARAMETER.finditer(piece) if after_query or found[0][0] == "?"]
    if "/" in piece and (mark := piece.find("?", piece.index("/"), -1)) >= 0:
        starts.append(mark)
    if "://" in piece and (mark := piece.find("#", piece.index("://"), -1)) >= 0:
        starts.append(mark)
    return min(starts, default=len(piece))

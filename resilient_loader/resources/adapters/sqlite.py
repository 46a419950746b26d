"""sqlite3. A fork keeps its connection: reopening would lose the user's functions, and closing may harm the parent."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from resilient_loader.errors import ResourceError
from resilient_loader.resources.adapters.base import Adapter, Reduction, added_state, always, with_state

_ATTRIBUTES = ("row_factory", "text_factory", "isolation_level")
_PRAGMAS = ("busy_timeout", "cache_size", "foreign_keys", "mmap_size", "query_only", "reverse_unordered_selects")


def _refuses_other_threads(connection: Any) -> bool:
    with ThreadPoolExecutor(1) as other:
        return "thread" in str(other.submit(connection.cursor).exception())


def _rows(connection: Any, query: str) -> list[tuple[Any, ...]]:
    import sqlite3

    with contextlib.closing(sqlite3.Cursor(connection)) as cursor:  # made this way, it has no row factory
        rows = cursor.execute(query).fetchall()
    return [tuple(os.fsdecode(value) if isinstance(value, bytes) else value for value in row) for row in rows]


def _extensions(connection: Any) -> set[str]:
    functions = {row[0] for row in _rows(connection, "pragma function_list") if not row[1]}
    return functions | {row[1] for row in _rows(connection, "pragma collation_list")}


def _detect_types(connection: Any) -> int:
    """Find the connection's `detect_types` by experiment, as no attribute has it. Without it, dates become strings."""
    import sqlite3

    callers: list[int] = []
    previous = sqlite3.converters.get("INT")

    def convert(value: bytes) -> object:
        callers.append(threading.get_ident())
        return (previous or int)(value)

    sqlite3.converters["INT"] = convert
    try:
        with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
            cursor.execute('select rootpage, 1 as "a [b]" from sqlite_master limit 1').fetchall()
            by_name = cursor.description[1][0] == "a"
    finally:
        del sqlite3.converters["INT"]
        sqlite3.converters.update({"INT": previous} if previous else {})
    return sqlite3.PARSE_COLNAMES * by_name | sqlite3.PARSE_DECLTYPES * (threading.get_ident() in callers)


def _source(connection: Any, name: str, path: str) -> str | bytes:
    if not path and hasattr(connection, "serialize"):
        return bytes(connection.serialize(name=name)) if _rows(connection, f'pragma "{name}".page_count')[0][0] else b""
    if not os.path.exists(path):
        raise ResourceError("its database has no file")
    return f"{Path(path).as_uri()}?mode=rw"


def _reduce_connection(connection: Any) -> Reduction:
    import sqlite3

    try:
        changes = connection.total_changes
    except sqlite3.ProgrammingError:
        return _closed_connection, ()
    if connection.in_transaction and changes:
        raise ResourceError("it may hold uncommitted changes, which no other connection sees; commit them first")
    databases = {name: path for _, name, path in _rows(connection, "pragma database_list")}
    if databases.pop("temp", None) is not None and _rows(connection, "select 1 from sqlite_temp_master"):
        raise ResourceError("its temporary tables would be lost")
    with contextlib.closing(sqlite3.connect(":memory:")) as plain:
        if added := _extensions(connection) - _extensions(plain):
            raise ResourceError(f"its functions or collations ({', '.join(sorted(added))}) would be lost")
    sources = {name: _source(connection, name, path) for name, path in databases.items()}
    pragmas = {name: row[0] for name in _PRAGMAS for row in _rows(connection, f"pragma {name}")}
    attributes = {name: getattr(connection, name) for name in _ATTRIBUTES}
    registered = [
        {key: function for key, function in table.items() if getattr(function, "__module__", "") != "sqlite3.dbapi2"}
        for table in (sqlite3.converters, sqlite3.adapters)
    ]
    args = (type(connection), sources, _detect_types(connection), pragmas, attributes, *registered)
    return with_state(_connect, args, added_state(connection, sqlite3.Connection))


def _connect(
    cls: Any,
    sources: dict[str, str | bytes],
    detect_types: int,
    pragmas: dict[str, int],
    attributes: dict[str, object],
    converters: dict[str, Any],
    adapters: dict[tuple[type, type], Any],
) -> object:
    import sqlite3

    sqlite3.converters.update(converters)
    for (adapted, _), adapter in adapters.items():
        sqlite3.register_adapter(adapted, adapter)
    connection = sqlite3.Connection.__new__(cls)
    for name, source in sources.items():
        uri = source if isinstance(source, str) else ":memory:"
        if name == "main":
            sqlite3.Connection.__init__(connection, uri, detect_types=detect_types, check_same_thread=False, uri=True)
        else:
            connection.execute("attach ? as ?", (uri, name))
        if source and isinstance(source, bytes):
            # Bytes 18 and 19 mark a copy of a WAL database, and SQLite will not open one of those in memory.
            connection.deserialize(source[:18] + b"\1\1" + source[20:], name=name)
    for name, value in pragmas.items():
        connection.execute(f"pragma {name} = {int(value)}")
    for name, setting in attributes.items():
        setattr(connection, name, setting)
    return connection


def _closed_connection() -> object:
    import sqlite3

    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        return connection


def _reduce_cursor(cursor: Any) -> Reduction:
    return _new_cursor, (type(cursor), cursor.connection, cursor.row_factory, cursor.arraysize)


def _new_cursor(cls: Any, connection: Any, row_factory: object, arraysize: int) -> object:
    cursor = cls(connection)
    cursor.row_factory, cursor.arraysize = row_factory, arraysize
    return cursor


ADAPTERS = (
    Adapter("sqlite3", "Connection", reduce=_reduce_connection, thread_unsafe=_refuses_other_threads),
    Adapter("sqlite3", "Cursor", parts=lambda cursor: [cursor.connection], reduce=_reduce_cursor, thread_unsafe=always),
)

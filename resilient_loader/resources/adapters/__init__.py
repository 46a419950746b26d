"""Adapters for the handles that isolating descriptors does not make safe. A new kind is one row and one test."""

import sys

from resilient_loader.resources.adapters import (
    archives,
    aws,
    databases,
    files,
    http,
    shared_memory,
    sqlite,
    stores,
    synchronization,
    tls,
)
from resilient_loader.resources.adapters.base import Adapter
from resilient_loader.resources.adapters.stores import reopening

__all__ = ["ADAPTERS", "Adapter", "loaded_adapters", "reopening"]

ADAPTERS: tuple[Adapter, ...] = tuple(
    adapter
    for family in (archives, aws, databases, files, http, shared_memory, sqlite, stores, synchronization, tls)
    for adapter in family.ADAPTERS
)


def loaded_adapters() -> dict[type, Adapter]:
    """The adapters whose libraries the user has imported, by class."""
    loaded = [adapter for adapter in ADAPTERS if adapter.module in sys.modules]
    classes = [(getattr(sys.modules[adapter.module], adapter.name, None), adapter) for adapter in loaded]
    return {cls: adapter for cls, adapter in classes if isinstance(cls, type)}

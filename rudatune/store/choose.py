"""The store that the settings name."""

from __future__ import annotations

from rudatune.settings import Settings
from rudatune.store.files import FileStore
from rudatune.store.memory import MemoryStore
from rudatune.store.protocol import Store


def open_store(settings: Settings) -> Store:
    if settings.store == "memory":
        return MemoryStore()
    if settings.store is None:
        return FileStore(settings.cache_folder)
    from rudatune.store.redis_server import server_at
    from rudatune.store.redis_store import store_on

    return store_on(server_at(settings.store), settings.cache_folder)

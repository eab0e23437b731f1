"""The store that the settings name."""

from __future__ import annotations

from rudatune.settings import Settings
from rudatune.store.files import FileStore
from rudatune.store.memory import MemoryStore
from rudatune.store.protocol import Store


def open_store(settings: Settings) -> Store:
    if settings.store == "memory":
        return MemoryStore()
    local = FileStore(settings.cache_folder)
    if settings.store is None:
        return local
    from rudatune.store.redis_server import server_at
    from rudatune.store.redis_store import RedisStore

    return RedisStore(server_at(settings.store), local)

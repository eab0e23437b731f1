import pytest

from rudatune.store import redis_server


@pytest.fixture
def server(monkeypatch, cache_dir, working_folder):
    """A Redis server that is the store. Each tuner may name a cache folder, as a machine."""
    pytest.importorskip("redis", reason="the redis extra is not installed")
    from tests.store import redis_process

    if not redis_process.PROGRAM:
        pytest.skip("no redis-server or valkey-server is installed")
    server, clients, real = redis_process.Server(), [], redis_server.Server
    monkeypatch.setenv("RUDATUNE_STORE", server.url)
    monkeypatch.delenv("RUDATUNE_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: cache_dir)
    monkeypatch.setattr(
        redis_server, "Server", lambda url: clients.append(real(url)) or clients[-1]
    )
    yield server
    for client in clients:
        client.close()
    server.kill()
    redis_server.server_at.cache_clear()

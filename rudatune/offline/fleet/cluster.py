"""Joining a Ray cluster, or starting one that stays on loopback."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any

LOCAL = "local"
CONNECT_SECONDS = 5.0

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OBJECT_STORE_BYTES = 128 << 20  # only descriptions and decisions travel


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the module `ray`, connected to the cluster at `address`."""
    host = _check_reachable(address)
    if address == LOCAL or host in _LOOPBACK:
        stay_on_loopback()
    try:
        import ray
    except ImportError:
        raise ValueError("--ray needs Ray: install rudatune with its `ray` extra") from None
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            with without_api_server():
                ray.init(LOCAL, **LOCAL_NODE, **quiet)
        else:
            _check_joinable(address)
            ray.init(address, **quiet)
        yield ray
    except ray.exceptions.RayError as error:
        raise RuntimeError(f"Ray failed: {error}") from None
    finally:
        ray.shutdown()


# With a TPU in the machine, Ray would ask the cloud's metadata service about it.
LOCAL_NODE: dict[str, Any] = {
    "include_dashboard": False,
    "object_store_memory": _OBJECT_STORE_BYTES,
    "resources": {"TPU": 0},
}


def stay_on_loopback() -> None:
    """Call it before Ray is imported, which reads these once."""
    # Despite its name this holds on Linux too. Without it Ray swaps 127.0.0.1 for the address
    # from which it can reach a public name server, and listens on every interface.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


@contextlib.contextmanager
def without_api_server() -> Iterator[None]:
    """Ray starts this process even with the dashboard and the usage statistics off.

    All that it does then is to ask three clouds' metadata addresses which one it runs in. There
    is no setting against that, and no public way round it.
    """
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError(
            "this release of Ray cannot be kept on loopback: start a cluster yourself, and pass "
            "its address to --ray"
        )
    original, Node.start_api_server = Node.start_api_server, lambda *args, **kwargs: None
    try:
        yield
    finally:
        Node.start_api_server = original


def _check_joinable(address: str) -> None:
    """Ray joins by any address but `ray://` only through a node on this host."""
    if address.startswith("ray://"):
        if importlib.util.find_spec("grpc") is None:
            raise ValueError("ray:// needs ray[client]: install rudatune with its `ray` extra")
        return
    from ray._private import services

    is_client = address == "auto" and os.environ.get("RAY_ADDRESS", "").startswith("ray://")
    if not is_client and hasattr(services, "find_node_ids") and not services.find_node_ids():
        raise ConnectionError(
            f"--ray {address} needs a Ray node on this host, and there is none. Use "
            "ray://HOST:10001, or first join with `ray start --address HOST:6379 --num-cpus 0`."
        )


def _check_reachable(address: str) -> str | None:
    """The address's host. Ray itself would try a wrong one for many minutes."""
    if address in (LOCAL, "auto"):
        return None
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port[:6]) < 65536:
        raise ValueError(
            f"--ray takes HOST:PORT, ray://HOST:PORT, auto or nothing, not {address!r}; "
            "put it after the problems"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(f"no Ray cluster answers at {address}: {error}") from None
    return host.strip("[]")

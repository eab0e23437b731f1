"""Tuning a list on every device of a cluster."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from rudatune.offline.fleet.cluster import connected
from rudatune.offline.fleet.coordinator import Coordinator, Slot
from rudatune.offline.fleet.worker import Worker
from rudatune.offline.jobs import Job
from rudatune.offline.tuning import JobResults
from rudatune.settings import Settings, resolve


def tune_on_ray(
    address: str, jobs: Sequence[Job], *, force: bool = False, widen: bool = False
) -> JobResults:
    """Tune the jobs on a Ray cluster, once for each of its hardware models.

    Args:
        address: `HOST:PORT`, `ray://HOST:PORT`, `auto`, or `local` to start a cluster here.
        jobs: From `select_jobs`.
        force: As for `tune_all`.
        widen: As for `tune_all`.

    Yields:
        Each job's position and result, as it ends.

    Raises:
        ValueError: The address is malformed, or Ray is not installed.
        ConnectionError: No cluster answers.
        RuntimeError: No worker could start.
    """
    by_device: dict[str, list[int]] = {}
    for position, job in enumerate(jobs):
        if job.device.startswith("cuda:") and job.device != "cuda:0":
            raise ValueError(f"Ray assigns the GPUs: use --device cuda, not {job.device}")
        by_device.setdefault(job.device, []).append(position)
    with connected(address) as ray:
        for device, positions in by_device.items():
            coordinator = Coordinator(ray, [jobs[n] for n in positions], force=force, widen=widen)
            for index, result in coordinator.run(functools.partial(_new_slots, ray, device, set())):
                yield positions[index], result


def _new_slots(ray: Any, device: str, known_nodes: set[str]) -> Iterator[Slot]:
    """One per GPU, or one per node with all of its cores, so that nothing runs beside a trial."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    for node in ray.nodes():
        if not node["Alive"] or node["NodeID"] in known_nodes:
            continue
        known_nodes.add(node["NodeID"])
        actor, settings = ray.remote(Worker), _worker_settings()
        cores, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        if device.startswith("cuda"):
            count, needs = gpus, {"num_gpus": 1, "num_cpus": 0}
        else:
            count, needs = min(cores, 1), {"num_cpus": cores}
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        placed = actor.options(scheduling_strategy=there, **needs)
        for _ in range(count):
            yield Slot(node["NodeManagerHostname"], functools.partial(placed.remote, settings))


def _worker_settings() -> dict[str, Any]:
    """Those that are not defaults. The store's URL, which may hold a password, stays here."""
    here, defaults = attrs.asdict(resolve()), attrs.asdict(Settings())
    chosen = {name: value for name, value in here.items() if value != defaults[name]}
    return chosen | {"mode": "tune", "store": None, "record": None}

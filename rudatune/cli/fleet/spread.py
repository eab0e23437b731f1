"""Tuning a list on every device of a cluster."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from rudatune.cli.fleet.cluster import connected
from rudatune.cli.fleet.coordinator import Coordinator, Ended, Seat
from rudatune.cli.fleet.worker import Worker
from rudatune.cli.problems.jobs import Job
from rudatune.settings import Settings, resolve


def tune_on_ray(address: str, jobs: Sequence[Job], *, force: bool, widen: bool) -> Ended:
    """Each job's position and outcome, once for each hardware model in the cluster."""
    by_device: dict[str, list[int]] = {}
    for position, job in enumerate(jobs):
        if job.device.startswith("cuda:") and job.device != "cuda:0":
            raise ValueError(f"Ray assigns the GPUs: use --device cuda, not {job.device}")
        by_device.setdefault(job.device, []).append(position)
    with connected(address) as ray:
        for device, positions in by_device.items():
            coordinator = Coordinator(ray, [jobs[n] for n in positions], force=force, widen=widen)
            for index, outcome in coordinator.run(list(_seats(ray, device))):
                yield positions[index], outcome


def _seats(ray: Any, device: str) -> Iterator[Seat]:
    """One per GPU, or one per node with all of its cores, so that nothing runs beside a trial."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    actor, settings = ray.remote(Worker), _worker_settings()
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        cores, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        if device.startswith("cuda"):
            count, needs = gpus, {"num_gpus": 1, "num_cpus": 0}
        else:
            count, needs = min(cores, 1), {"num_cpus": cores}
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        placed = actor.options(scheduling_strategy=there, **needs)
        for _ in range(count):
            yield Seat(node["NodeManagerHostname"], functools.partial(placed.remote, settings))


def _worker_settings() -> dict[str, Any]:
    """Those that are not defaults. The store's URL, which may hold a password, stays here."""
    here, defaults = attrs.asdict(resolve()), attrs.asdict(Settings())
    chosen = {name: value for name, value in here.items() if value != defaults[name]}
    return chosen | {"mode": "tune", "store": None, "record": None}

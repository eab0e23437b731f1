"""A miss under `torch.compile`. This module is imported only once Dynamo has been.

Dynamo can trace a hit, but not the miss path. So a miss runs outside the graph where a graph break
is allowed. Elsewhere the route is chosen while tracing, with no tuning, and is a constant of the
graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _get_error_on_graph_break

from rudatune.tuner.routes import Route


def find_route(tuner: Any, device: Any, tunables: Any, key: Any, *call: Any) -> Route:
    route: Route
    if torch.compiler.is_dynamo_compiling() and not _may_break_the_graph():
        route = _route_while_tracing(tuner, device, tunables, key)
    else:
        route = _outside_the_graph(tuner, device, tunables, key, *call)
    return route


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_break_the_graph() -> bool:
    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export or _get_error_on_graph_break())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _route_while_tracing(tuner: Any, device: Any, tunables: Any, key: Any) -> Any:
    return tuner._route_while_tracing(device, tunables, key)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(tuner: Any, *call: Any) -> Any:
    return tuner._route_of_miss(*call)

"""Turns a case's flows into routes, and finds the backends that can serve them."""

from xferbench import backends
from xferbench.backends.contract import Backend, End, Route
from xferbench.backends.options import BackendOptions
from xferbench.errors import Unavailable
from xferbench.gpu.vendor_info import AMD
from xferbench.sweep.case import Flow
from xferbench.system.facts import Host

Hosts = tuple[Host, Host]
"""The initiator's host, followed by the target's host."""


def routes_of(
    flows: tuple[Flow, ...],
    segs: tuple[str, str],
    traffic: str,
    hosts: Hosts,
    options: BackendOptions,
    vram_allocator: str = "plain",
) -> list[Route]:
    routes = []
    for flow in flows:
        near, far = End(hosts[0], segs[0], flow.initiator_device), End(hosts[1], segs[1], flow.target_device)
        routes.append(Route(near, far, traffic, options, vram_allocator))
    return routes


def candidates(backend_name: str, routes: list[Route]) -> list[Backend]:
    """Returns the backends that may serve all the routes, best first. Raises Unavailable if there is none."""
    for end in (routes[0].initiator, routes[0].target):
        if end.seg == "vram" and not end.host.gpus:
            for unusable in end.host.unusable_gpus:
                raise Unavailable(f"the {end.host.role}'s GPUs cannot be used: {unusable.cause}", unusable.remedy)
            raise Unavailable(
                f"VRAM needs a GPU, and the {end.host.role} has none ({end.host.gpu_absence})",
                f"use --{end.host.role}-seg-type dram, or in a container --gpus all (NVIDIA) or "
                f"{AMD.container_gpus} (AMD)",
            )
    usable, reasons = [], []
    for name in backends.auto_order(routes[0]) if backend_name == backends.AUTO else [backend_name]:
        backend = backends.get(name)
        try:
            if routes[0].traffic == "ping-pong" and not backend.ping_pong:
                raise Unavailable(f"{name} has no ping-pong", "use --traffic stream")
            for route in routes:
                backend.probe(route)
            usable.append(backend)
        except Unavailable as reason:
            reasons.append(reason)
    if not usable:
        raise reasons[-1]
    return usable

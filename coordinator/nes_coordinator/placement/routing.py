"""Shortest routes along the downstream links of a topology."""

from __future__ import annotations

from nes_core.topology import Topology


class RoutingTable:
    def __init__(self, topology: Topology) -> None:
        self.workers = topology.workers
        self._routes_by_origin: dict[str, dict[str, tuple[str, ...]]] = {}

    def get_downstream_hosts(self, host: str) -> list[str]:
        return [target for target in self.workers[host].downstream if target in self.workers]

    def get_routes(self, origin: str) -> dict[str, tuple[str, ...]]:
        """Maps each host that is reachable from `origin` to the hosts after `origin` on a shortest route.

        Among routes of equal length, the one over the links that the topology lists first is chosen.
        """
        if origin not in self._routes_by_origin:
            routes: dict[str, tuple[str, ...]] = {origin: ()}
            queue = [origin]
            for host in queue:
                for target in self.get_downstream_hosts(host):
                    if target not in routes:
                        routes[target] = (*routes[host], target)
                        queue.append(target)
            self._routes_by_origin[origin] = routes
        return self._routes_by_origin[origin]

    def has_route(self, origin: str, target: str) -> bool:
        return target in self.get_routes(origin)

    def count_hops(self, origin: str, target: str) -> int:
        return len(self.get_routes(origin)[target])

    def get_hosts_between(self, origin: str, target: str) -> list[str]:
        """Returns the hosts on any route from `origin` to `target`, inclusive, nearest to `origin` first."""
        return [host for host in self.get_routes(origin) if self.has_route(host, target)]

"""Orders for the client that runs beside an engine, and its answers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from launcher.addresses import from_same_node
from launcher.errors import Finding, error
from launcher.node import docker
from launcher.node.command import Command
from launcher.node.record import Record
from launcher.node.scripts import python


@dataclass(frozen=True)
class Health:
    """`stranger`: another program has the port. `refused`: the API rejects the request itself.

    A router that should demand the key and does not is `refused`, with the detail `unguarded`.
    """

    state: Literal["ready", "busy", "starting", "wedged", "inscrutable", "stranger", "refused"]
    detail: str = ""
    model: str = ""


def check(container: str, record: Record, timeout: float) -> Command:
    return replace(_order(container, record, do="check", timeout=timeout), timeout=timeout * 2 + 20)


def await_token(container: str, record: Record) -> Command:
    return _order(container, record, do="await")


def request(container: str, record: Record, path: str, body: Mapping[str, Any] | None) -> Command:
    """A GET, or a POST of the body with the model filled in. The reply starts with the status."""
    return _order(container, record, do="relay", path=path, body=body)


def metrics(container: str, record: Record) -> Command:
    """Prints the sum of each of the engine's own series, as JSON."""
    return replace(_order(container, record, do="metrics"), timeout=20)


def steer(
    container: str, router: Record, do: str, workers: Sequence[Mapping[str, Any]], seconds: float
) -> Command:
    """`do` is withdraw or enlist. It fails, saying why, if that takes longer than `seconds`."""
    url = router.url_at(from_same_node(router.host))
    order = {"do": do, "router": url, "workers": workers, "seconds": seconds}
    command = docker.exec_in(container, python("routing.py"), timeout=seconds + 60)
    return replace(command, stdin=json.dumps(order).encode() + b"\n")


def read_health(line: bytes) -> Health | None:
    try:
        return Health(**json.loads(line))
    except (TypeError, ValueError):
        return None


def _order(container: str, record: Record, **details: Any) -> Command:
    order = {"host": from_same_node(record.host), "port": record.port, "tls": record.tls, **details}
    order |= {"engine": record.engine, "role": record.role}
    command = docker.exec_in(container, python("api_client.py"), timeout=None)
    return replace(command, stdin=json.dumps(order).encode() + b"\n")


def no_python(record: Record) -> Finding:
    return error(
        "image-incomplete",
        "the image has no python3 on its PATH, which the launcher needs to ask for a token",
        "use an image that has",
        node=record.node,
    )

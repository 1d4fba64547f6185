"""Finds out whether nodes can open connections to each other. Runs on the image's Python.

Arguments: ADDRESS PORT MODE. Listens on a port of the kernel's choice, as the engines do, and in
the mode `hold` on PORT too. Prints its port and whether PORT is open, reads a JSON list of
[address, port], and prints what each gave.
"""

from __future__ import annotations

import contextlib
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

PATIENCE = 4  # seconds: time for a first packet and two more


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=4096)


def reach(target: tuple[str, int]) -> str:
    try:
        socket.create_connection((target[0], target[1]), PATIENCE).close()
    except ConnectionRefusedError:
        return "refused"
    except OSError as problem:
        return problem.strerror or "no answer"
    return "open"


if __name__ == "__main__":
    own_address, meeting_port, mode = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    servers = [listen(own_address, 0)]
    if mode == "hold":
        with contextlib.suppress(OSError):
            servers.append(listen(own_address, meeting_port))
    is_open = meeting_port > 0 and reach((own_address, meeting_port)) == "open"
    print(json.dumps([servers[0].getsockname()[1], is_open]), flush=True)
    targets = json.loads(sys.stdin.readline() or "[]")
    with ThreadPoolExecutor(64) as pool:
        print(json.dumps(list(pool.map(reach, targets))), flush=True)
    sys.stdin.read()  # keep listening until the others have finished

"""How ranks meet: at the rendezvous address first, then on a random port of Gloo's interface."""

import fcntl
import json
import os
import socket
import threading
import time

from .faults import die, hang, say

SIOCGIFADDR = 0x8915


def bind(host, port):
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((host, port))
    return listener


def listen(host, port):
    listener = bind(host, port)
    listener.listen(128)
    return listener


def _gloo_address():
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if not name:
        return socket.gethostbyname(socket.gethostname())
    try:
        with socket.socket() as probe:
            reply = fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
    except OSError:
        die(
            "RuntimeError: [enforce fail at /pytorch/third_party/gloo/gloo/transport/tcp/device.cc:"
            f"84] ifa != nullptr. Unable to find address for: {name}"
        )
    return socket.inet_ntoa(reply[20:24])


def _check_nccl_interface():
    rule = os.environ.get("NCCL_SOCKET_IFNAME", "")
    wanted = tuple(rule.lstrip("^=").split(","))
    exact = rule.lstrip("^").startswith("=")
    matches = [n in wanted if exact else n.startswith(wanted) for _, n in socket.if_nameindex()]
    if all(matches) if rule.startswith("^") else not any(matches):
        say("NCCL WARN Bootstrap : no socket interface found")
        die("RuntimeError: NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)")


def _connect_until_answered(address, source):
    while True:
        try:
            connection = socket.create_connection(address, 2, source_address=(source, 0))
        except OSError:
            time.sleep(0.02)
        else:
            connection.settimeout(None)
            return connection


class Peer:
    """Lines of JSON to and from another rank. A dead peer reads as None."""

    def __init__(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = connection.getpeername()[0]
        self._connection = connection
        self._lines = connection.makefile("rb")

    def send(self, message):
        try:
            self._connection.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            return

    def receive(self):
        try:
            return json.loads(self._lines.readline())
        except (OSError, ValueError):
            return None


class Group:
    def __init__(self, settings):
        self.peers = {}
        self._settings = settings
        self._shape = [settings.nodes, settings.tp, settings.pp, settings.dp]
        self._one_step = threading.Lock()

    def meet(self):
        settings = self._settings
        if settings.nodes == 1:
            return
        self._gloo = listen(_gloo_address(), 0)
        _check_nccl_interface()
        if settings.host_ip == "0.0.0.0":
            hang()
        bind(settings.host_ip, 0).close()
        if settings.rank:
            self._join()
        else:
            self._gather()

    def _join(self):
        settings = self._settings
        head = self.peers[0] = Peer(_connect_until_answered(settings.master, settings.host_ip))
        head.send({"rank": settings.rank, "shape": self._shape, "gloo": self._gloo.getsockname()})
        if not (gloo := head.receive()):
            hang()
        self._mesh(gloo)

    def _gather(self):
        settings = self._settings
        try:
            self._store = listen("0.0.0.0", settings.master[1])
        except OSError:
            die(
                "torch.distributed.DistNetworkError: The server socket has failed to listen on any "
                f"local network address. port: {settings.master[1]}, useIpv6: false, code: -98, "
                "name: EADDRINUSE, message: address already in use"
            )
        # The head is a client of its own store, so it too needs the right address.
        _connect_until_answered(settings.master, settings.host_ip).close()
        while len(self.peers) < settings.nodes - 1:
            peer = Peer(self._store.accept()[0])
            if not isinstance(hello := peer.receive(), dict):
                continue
            if hello["rank"] in self.peers or hello["shape"] != self._shape:
                die(
                    f"torch.distributed.DistStoreError: rank {hello['rank']} at {peer.address} "
                    "joined twice, or with other sizes"
                )
            self._mesh(hello["gloo"])
            self.peers[hello["rank"]] = peer
        for peer in self.peers.values():
            peer.send(self._gloo.getsockname())

    def _mesh(self, address):
        try:
            socket.create_connection(tuple(address)).close()
        except OSError as problem:
            die(
                "RuntimeError: Gloo connectFullMesh failed with [/pytorch/third_party/gloo/gloo/"
                f"transport/tcp/pair.cc:152] connect {address}: {problem.strerror}"
            )

    def step(self):
        """On the head: one round trip to every worker. False if one has died."""
        with self._one_step:
            for peer in self.peers.values():
                peer.send("step")
            return all([peer.receive() for peer in self.peers.values()])  # noqa: C419

    def follow(self):
        """On a worker: answer the head's steps, and outlive it."""
        while self.peers[0].receive():
            self.peers[0].send("done")
        hang()


def meet_through_ray(settings):
    """The addresses of the Ray nodes, once they hold the GPUs that the sizes need."""
    try:
        import ray
    except ImportError:
        die("ValueError: Failed to import Ray: No module named 'ray'. Please install Ray.")
    ray.init(address="auto", log_to_driver=False, logging_level="WARNING")
    # Ray finds no GPUs on test nodes unless it is told of them; then any cluster will do.
    while 0 < ray.cluster_resources().get("GPU", 0) < settings.world:
        say("INFO Waiting for creating a placement group of specs for 10 seconds.")
        time.sleep(1)
    addresses = sorted(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"])
    if settings.host_ip not in addresses:
        die("RuntimeError: Every node should have a unique IP address. Check VLLM_HOST_IP.")
    say(f"INFO Connected to Ray cluster with {len(addresses)} nodes: {' '.join(addresses)}")
    return addresses

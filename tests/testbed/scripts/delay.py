"""delay.py SECONDS: hold back the operator's packets to the nodes. Not every kernel has netem."""

import fcntl
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000

# The device, and with it the routes, ends with this process.
tunnel = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", b"delay", IFF_TUN | IFF_NO_PI))
ROUTES = """
    link set delay up txqueuelen 10000
    route add 10.10.0.0/25 dev delay src 10.10.0.1
    route add 10.10.0.128/25 dev delay src 10.10.0.1
"""
subprocess.run(["ip", "-batch", "-"], input=ROUTES, text=True, check=True)
onward = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
onward.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"management")
held = queue.SimpleQueue()


def release():
    while True:
        due, packet = held.get()
        time.sleep(max(0, due - time.monotonic()))
        onward.sendto(packet, (socket.inet_ntoa(packet[16:20]), 0))


threading.Thread(target=release, daemon=True).start()
print("ready", flush=True)
while packet := os.read(tunnel, 65536):
    if packet[0] >> 4 == 4:
        held.put((time.monotonic() + float(sys.argv[1]), packet))

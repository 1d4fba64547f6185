"""Just enough HTTP/1.1. Importing http.server would double the stand-in's start."""

import json
from types import GeneratorType

from .faults import in_background

REASONS = {200: "OK", 400: "Bad Request", 401: "Unauthorized", 404: "Not Found"}


def serve(listener, handle, certificate=None, key=None):
    """`handle(method, path, headers, body)` gives a status and text, JSON or a stream of events."""
    context = None
    if certificate:
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
    listener.listen(128)
    in_background(_accept, listener, handle, context)


def _accept(listener, handle, context):
    while True:
        in_background(_converse, listener.accept()[0], handle, context)


def _converse(connection, handle, context):
    try:
        if context:
            connection = context.wrap_socket(connection, server_side=True)
        with connection, connection.makefile("rb") as lines:
            while _answer(connection, lines, handle):
                pass
    except (OSError, ValueError):
        return


def _answer(connection, lines, handle):
    method, target, version = lines.readline().decode().split()
    headers = {}
    while line := lines.readline().decode().strip():
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    body = lines.read(int(headers.get("content-length", 0)))
    if headers.get("transfer-encoding") == "chunked":
        while chunk := lines.read(int(lines.readline(), 16) + 2)[:-2]:
            body += chunk
    status, content = handle(method, target, headers, body)

    def head(kind, framing):
        reason = REASONS.get(status, "Service Unavailable")
        return f"HTTP/1.1 {status} {reason}\r\ncontent-type: {kind}\r\n{framing}\r\n\r\n".encode()

    if isinstance(content, GeneratorType):
        connection.sendall(head("text/event-stream", "transfer-encoding: chunked"))
        for event in content:
            data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            connection.sendall(b"%x\r\n%s\r\n" % (len(data), data))
        connection.sendall(b"0\r\n\r\n")
    else:
        text = isinstance(content, str)
        data = (content if text else json.dumps(content)).encode()
        kind = "text/plain; charset=utf-8" if text else "application/json"
        connection.sendall(head(kind, f"content-length: {len(data)}") + data)
    return version == "HTTP/1.1" and headers.get("connection", "").lower() != "close"

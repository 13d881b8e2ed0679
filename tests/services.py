"""An owner for a test to talk to, and requests to a server."""

import contextlib
import http.client

from tests.processes import Service


def share(save, name, *flags):
    return Service("tierstore", "share", save, "--name", name, *flags)


def request(port, path, body=None):
    """Return the status and the body of an answer from loopback. No proxy is asked."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as server:
        server.request("GET" if body is None else "POST", path, body)
        response = server.getresponse()
        return response.status, response.read().decode()

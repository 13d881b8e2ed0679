"""A server whose worker processes all read one store. It needs no web framework.

Start the store's owner, and then either server:

    tierstore share model.tierstore --name recs --tier dram=10% --tier cxl=emulated &
    gunicorn --workers 4 --bind 127.0.0.1:8000 examples.server:wsgi
    uvicorn --workers 4 --host 127.0.0.1 --port 8000 examples.server:asgi

A request gives each table one bag of ids for each sample, and gets one row for each sample:

    curl 127.0.0.1:8000/pool -d '{"user": [[1], [2]], "item": [[3, 14, 15], []]}'
    curl 127.0.0.1:8000/stats

To roll a model out, save it over model.tierstore and send the owner SIGHUP. The variable
STORE_NAME gives another name than "recs".
"""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from itertools import accumulate
from typing import Any

import tierstore as ts

MAX_BODY_BYTES = 1 << 20
NAME = os.environ.get("STORE_NAME", "recs")
_store: ts.Store | None = None


def attached(timeout_seconds: float = 0) -> ts.Store:
    """Return the store, attaching to it if this process has not yet."""
    global _store
    if _store is None:
        # The workers are the parallelism, so each call stays on one thread.
        _store = ts.Store.attach(NAME, timeout_seconds=timeout_seconds, threads=1)
    return _store


# With gunicorn's --preload this runs once, before the fork, and the workers are attached all the
# same. It must not raise: if one worker fails to start, gunicorn ends all the others.
try:
    attached(timeout_seconds=25)
except ts.TierStoreError as error:
    print(f"answering 503 until the store can be attached: {error}", file=sys.stderr)


def parse(body: bytes) -> tuple[list[int], list[int], list[str]]:
    """Return a request's ids, offsets and tables."""
    features = json.loads(body)
    if not isinstance(features, dict) or len({len(bags) for bags in features.values()}) != 1:
        raise ValueError("the body must map table names to equally long lists of bags")
    bags = [bag for feature in features.values() for bag in feature]
    ids = [id_ for bag in bags for id_ in bag]
    if not all(type(id_) is int and -(1 << 63) <= id_ < 1 << 64 for id_ in ids):
        raise ValueError("ids must be integers of 64 bits")
    return ids, [0, *accumulate(map(len, bags))], list(features)


def respond(method: str, path: str, body: bytes) -> tuple[HTTPStatus, bytes]:
    """Return the status and the JSON that answer a request."""

    def reply(status: HTTPStatus, **fields: object) -> tuple[HTTPStatus, bytes]:
        return status, json.dumps({"worker": os.getpid(), **fields}).encode()

    if (method, path) == ("GET", "/stats"):
        try:
            return reply(HTTPStatus.OK, stats=attached().stats().to_dict())
        except ts.TierStoreError as error:
            return reply(HTTPStatus.SERVICE_UNAVAILABLE, error=str(error))
    if (method, path) != ("POST", "/pool"):
        return reply(HTTPStatus.NOT_FOUND, error="there are POST /pool and GET /stats")
    if len(body) > MAX_BODY_BYTES:
        return reply(HTTPStatus(413), error=f"a body may have {MAX_BODY_BYTES} bytes")
    try:
        ids, offsets, tables = parse(body)
    except (ValueError, TypeError, RecursionError) as error:
        return reply(HTTPStatus.BAD_REQUEST, error=str(error))
    try:
        # One call for every feature, so that all the rows are of one model.
        pooled = attached().lookup_batch(ids, offsets, tables=tables)
        return reply(HTTPStatus.OK, pooled=pooled.tolist())
    except LookupError as error:  # no such table or id
        return reply(HTTPStatus.BAD_REQUEST, error=str(error))
    except ts.TierStoreError as error:  # such as a failed disk, so another machine may do better
        return reply(HTTPStatus.SERVICE_UNAVAILABLE, error=str(error))


def wsgi(environ: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    """The application for gunicorn."""
    body = environ["wsgi.input"].read(MAX_BODY_BYTES + 1)
    status, content = respond(environ["REQUEST_METHOD"], environ["PATH_INFO"], body)
    start_response(f"{status.value} {status.phrase}", [("Content-Type", "application/json")])
    return [content]


async def asgi(
    scope: dict[str, Any],
    receive: Callable[[], Awaitable[dict[str, Any]]],
    send: Callable[[dict[str, Any]], Awaitable[None]],
) -> None:
    """The application for uvicorn."""
    if scope["type"] != "http":
        return
    body, has_more = b"", True
    while has_more and len(body) <= MAX_BODY_BYTES:
        message = await receive()
        body, has_more = body + message.get("body", b""), message.get("more_body", False)
    # A lookup releases the GIL, so the event loop goes on while one waits for flash.
    status, content = await asyncio.to_thread(respond, scope["method"], scope["path"], body)
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status.value, "headers": headers})
    await send({"type": "http.response.body", "body": content})

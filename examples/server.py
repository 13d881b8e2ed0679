"""A recommender whose worker processes share one model, and roll out the next on one signal.

It needs no web framework. Save a model, start its owner, and then start either server:

    python -m examples.server model.tierstore
    tierstore share model.tierstore --name recs --tier dram=10% --tier flash=direct &
    gunicorn --workers 4 --preload --bind 127.0.0.1:8000 examples.server:wsgi
    uvicorn --workers 4 --host 127.0.0.1 --port 8000 examples.server:asgi

A request gives the items that a user has seen, and gets a score for each candidate:

    curl 127.0.0.1:8000/score -d '{"history": [3, 14, 15], "candidates": [92, 65]}'

A rollout is a rename and a SIGHUP to the owner:

    python -m examples.server next.tierstore && mv next.tierstore model.tierstore && kill -HUP %1

The variable STORE_NAME gives another name than "recs".
"""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import torch
from torch import Tensor, nn

import tierstore as ts
import tierstore.torch

ITEMS, DIM, MAX_BODY_BYTES = 20_000, 32, 1 << 20
NAME = os.environ.get("STORE_NAME", "recs")
_served: Any = None


class Ranker(nn.Module):
    """Scores candidates against the mean of a user's history."""

    def __init__(self, items: int = ITEMS, dim: int = DIM) -> None:
        super().__init__()
        self.history = nn.EmbeddingBag(items, dim, mode="mean")
        self.candidates = nn.Embedding(items, dim)
        self.top = nn.Sequential(nn.Linear(2 * dim, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, history: Tensor, candidates: Tensor) -> Tensor:
        items = self.candidates(candidates)
        user = self.history(history, history.new_zeros(1)).expand_as(items)
        return self.top(torch.cat([user, items], dim=1))[:, 0]


def served(timeout_seconds: float = 0) -> Any:
    """Return the model, attaching to it if this process has not yet."""
    global _served
    if _served is None:
        torch.set_num_threads(1)  # the workers are the parallelism
        _served = tierstore.torch.attach(Ranker, NAME, timeout_seconds=timeout_seconds)
    return _served


def parse(body: bytes) -> list[Tensor]:
    """Return a request's history and candidates."""
    fields = json.loads(body)
    lists = [fields["history"], fields["candidates"]]
    if not all(type(ids) is list and all(type(id_) is int for id_ in ids) for ids in lists):
        raise ValueError("history and candidates must be lists of integers")
    return [torch.tensor(ids, dtype=torch.int64) for ids in lists]


def respond(method: str, path: str, body: bytes) -> tuple[HTTPStatus, bytes]:
    """Return the status and the JSON that answer a request."""

    def reply(status: HTTPStatus, **fields: object) -> tuple[HTTPStatus, bytes]:
        return status, json.dumps({"worker": os.getpid(), **fields}).encode()

    if (method, path) != ("POST", "/score"):
        return reply(HTTPStatus.NOT_FOUND, error="there is only POST /score")
    if len(body) > MAX_BODY_BYTES:
        return reply(HTTPStatus(413), error=f"a body may have {MAX_BODY_BYTES} bytes")
    try:
        inputs = parse(body)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        return reply(HTTPStatus.BAD_REQUEST, error=f"{type(error).__name__}: {error}")
    try:
        # served()(*inputs) would do, but for naming the version that answered.
        with served().pinned() as (model, version):
            return reply(HTTPStatus.OK, scores=model(*inputs).tolist(), version=version)
    except IndexError as error:  # no such item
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


if __name__ == "__main__":
    ranker = Ranker()  # with random weights: train it here
    tierstore.torch.tier(ranker)
    print("saved version", tierstore.torch.save(ranker, sys.argv[1]))
else:
    # With gunicorn's --preload this runs once, before the fork. It must not raise: if one worker
    # fails to start, gunicorn ends all the others.
    try:
        served(timeout_seconds=25)
    except ts.TierStoreError as error:
        print(f"answering 503 until the store can be attached: {error}", file=sys.stderr)

"""One Ray actor for each shard, replaced when it dies."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tierstore._base.errors import InvalidTypeError, InvalidValueError, StoreClosedError
from tierstore._shards.fleet import Arguments, NoAnswer
from tierstore._shards.shard import Shard
from tierstore._shards.shares import Window
from tierstore.ray._cluster import check_connected

# No CPU is reserved, or a small cluster would leave some shards waiting for ever.
_DEFAULT_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
_NO_PLACE = {"runtime_env"}  # any other option leaves the choice of a node to Ray
_OUR_OPTIONS = ("max_restarts", "max_task_retries", "lifetime", "name", "max_concurrency")


def check_actor_options(options: object) -> dict[str, Any]:
    """Return the user's options for an actor, on top of the defaults."""
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise InvalidTypeError(f"actor_options must be a mapping, not {options!r}")
    if taken := [name for name in _OUR_OPTIONS if name in options]:
        raise InvalidValueError(f"actor_options cannot set {taken[0]}: the store manages it")
    return _DEFAULT_OPTIONS | dict(options)


class Actors:
    """The `Transport` of shards that are Ray actors.

    Actors are replaced here, not by Ray's ``max_restarts``, which gives up on one that was
    stopped with ``ray.kill``.
    """

    def __init__(self, ray: Any, options: Sequence[Mapping[str, Any]]) -> None:
        self._ray, self._options = ray, options
        self._class = ray.remote(Shard)
        self._lock = threading.Lock()
        self._closed = False
        self.restarts = [0] * len(options)
        self._handles: list[Any] = []
        self._nodes: dict[int, str] = {}
        try:
            for shard in range(len(options)):
                self._handles.append(self._start(shard))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Arguments, seconds: float | None) -> dict[int, Any]:
        """Call `method` on the shards that `arguments` names, all at once."""
        handles = self._handles_of(arguments)
        calls = {s: getattr(handle, method).remote(*arguments[s]) for s, handle in handles.items()}
        return self._collect(calls, handles, seconds)

    def deal(self, generation: int, windows: Mapping[int, Window], seconds: float | None) -> bool:
        """Deal windows out. The pieces go from actor to actor, through Ray's object store."""
        handles, parts = self._handles_of(windows), len(self._handles)
        hands = {
            s: handle.deal.options(num_returns=parts + 1).remote(generation, windows[s], parts)
            for s, handle in handles.items()
        }
        # Awaited first, or a dealer's death would look like that of every shard that it deals to.
        if any(
            self._collect({s: hand[-1] for s, hand in hands.items()}, handles, seconds).values()
        ):
            return False
        pieces = {s: (generation, *(hand[s] for hand in hands.values())) for s in range(parts)}
        return not any(self.call("accept", pieces, seconds).values())

    def close(self) -> None:
        """End every actor, which frees its memory."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for handle in self._handles:
            self._kill(handle)

    def _handles_of(self, shards: Iterable[int]) -> dict[int, Any]:
        if self._closed:
            raise StoreClosedError("the store is closed")
        check_connected(self._ray)
        return {shard: self._handles[shard] for shard in shards}

    def _collect(
        self, calls: Mapping[int, Any], handles: Mapping[int, Any], seconds: float | None
    ) -> dict[int, Any]:
        deadline = None if seconds is None else time.monotonic() + seconds
        answers: dict[int, Any] = {}
        errors = self._ray.exceptions
        gone = errors.ActorDiedError, errors.ActorUnschedulableError, errors.OutOfMemoryError
        for shard, pending in calls.items():
            try:
                answers[shard] = self._ray.get(pending, timeout=_seconds_until(deadline))
            except errors.RayTaskError as error:
                error.cause.add_note(f"raised in shard {shard}")
                raise error.cause from error
            except (errors.GetTimeoutError, errors.ActorUnavailableError):
                answers[shard] = NoAnswer(None)  # Ray is slow to decide that a silent node is dead
            except errors.RayError as error:
                answers[shard] = NoAnswer(error)
                if isinstance(error, gone):
                    self._replace(shard, handles[shard])
        return answers

    def _start(self, shard: int) -> Any:
        options = dict(self._options[shard])
        if all(options[name] == _DEFAULT_OPTIONS.get(name) for name in options.keys() - _NO_PLACE):
            options["scheduling_strategy"] = self._emptiest_node(shard)
        try:
            return self._class.options(**options).remote()
        except (TypeError, ValueError) as error:
            raise InvalidValueError(f"Ray refused to start shard {shard}: {error}") from error

    def _emptiest_node(self, shard: int) -> Any:
        """Choose a node: for an actor that reserves nothing, Ray heeds only a hard affinity."""
        alive = [node for node in self._ray.nodes() if node["Alive"]]
        workers = [node for node in alive if node["Resources"].get("CPU")] or alive
        held = Counter(node for other, node in self._nodes.items() if other != shard)
        self._nodes[shard] = min((node["NodeID"] for node in workers), key=held.__getitem__)
        strategies = self._ray.util.scheduling_strategies
        return strategies.NodeAffinitySchedulingStrategy(self._nodes[shard], soft=False)

    def _replace(self, shard: int, dead: Any) -> None:
        check_connected(self._ray)
        with self._lock:
            if not self._closed and self._handles[shard] is dead:  # else another caller was first
                self._kill(dead)
                self._handles[shard] = self._start(shard)
                self.restarts[shard] += 1

    def _kill(self, handle: Any) -> None:
        # Once disconnected, any call to Ray would start a new cluster.
        if self._ray.is_initialized():
            with contextlib.suppress(self._ray.exceptions.RayError, ValueError):
                self._ray.kill(handle)


def _seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)

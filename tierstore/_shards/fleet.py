"""The shards of one generation, as the caller sees them: loaded, asked, changed and restored.

Every call says which generation it is for, and how many changes the shard must have made. A shard
that cannot honour that answers `Behind` and does nothing. It is then loaded, and given the changes
that it says it lacks. So no answer is stale, and no change is sent to a shard that may have it.
"""

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tierstore._base.errors import StoreClosedError, TierStoreError
from tierstore._base.sizes import MIB
from tierstore._shards.journal import Change, Journal
from tierstore._shards.loading import ShardSpec, State
from tierstore._shards.shard import Behind, Refusal
from tierstore._shards.shares import Window

# A request that crashes its shard would otherwise go on crashing every replacement.
_MOST_FAILURES = 5
# A round of dealing makes a piece from each dealer for each shard.
_MOST_DEALERS = 32
_REPLAY_BYTES = 16 * MIB
_POLL_SECONDS, _PAUSE_SECONDS = 0.005, 0.1

Arguments = Mapping[int, tuple[Any, ...]]


class ShardUnavailableError(TierStoreError, ConnectionError):
    """The cluster cannot be reached, or a shard gave no answer in time."""


class NoAnswer(NamedTuple):
    """Stands for the answer to a call that may have run, may yet run, or may never run."""

    failure: Exception | None
    """None if the shard was only silent."""


class Transport(Protocol):
    """Reaches one ``Shard`` for each part, and puts an empty one in the place of one that dies.

    It sends each call once, and raises what a shard raises.
    """

    restarts: list[int]

    def call(self, method: str, arguments: Arguments, seconds: float | None) -> dict[int, Any]:
        """Call a method of the shards that `arguments` names. Return each answer, or `NoAnswer`."""

    def deal(self, generation: int, windows: Mapping[int, Window], seconds: float | None) -> bool:
        """Have some shards ``deal`` and all ``accept`` their pieces. Return whether all did."""

    def close(self) -> None:
        """End the shards."""


class _Patience:
    """How long one call of the store may still wait, over all its round trips."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._start, self._failures = seconds, time.monotonic(), Counter[int]()

    def renew(self) -> None:
        self._start = time.monotonic()

    def seconds_left(self) -> float | None:
        return self._seconds and max(self._start + self._seconds - time.monotonic(), 0)

    def pause(self, part: int, seconds: float) -> None:
        if self.seconds_left() == 0:
            raise ShardUnavailableError(
                f"shard {part} gave no answer within {self._seconds:g} s: it may be loading, or "
                "waiting for a node with the resources that it asks for"
            )
        time.sleep(seconds)

    def note_failure(self, part: int, failure: Exception | None) -> None:
        self._failures[part] += failure is not None
        if self._failures[part] >= _MOST_FAILURES:
            raise ShardUnavailableError(
                f"shard {part} failed {_MOST_FAILURES} times in one call: {failure}"
            ) from failure


class Fleet:
    """One generation's shards. Any threads may `ask`; one at a time may `load` or `change`."""

    def __init__(
        self,
        transport: Transport,
        specs: Sequence[ShardSpec],
        windows: Sequence[Window],
        timeout_seconds: float | None,
    ) -> None:
        self._transport, self._specs, self._timeout_seconds = transport, specs, timeout_seconds
        self.generation, self._parts = specs[0].generation, range(len(specs))
        self._windows, self._journal = windows, Journal(len(specs))
        self._restoring = [threading.Lock() for _ in specs]

    def check(self) -> None:
        """Have the shards check the whole save between them, with no time limit."""
        self._insist("check", {spec.part: (spec,) for spec in self._specs}, _Patience(None))

    def load(self, *, is_first: bool) -> None:
        """Have the shards read the windows in turns and deal out the rows, until all are loaded.

        That has no time limit, and for the first generation nor has any answer but the first.
        """
        self._insist("ping", dict.fromkeys(self._parts, ()), _Patience(self._timeout_seconds))
        seconds, windows = None if is_first else self._timeout_seconds, iter(self._windows)
        dealers, everyone = itertools.cycle(self._parts), self._everyone()
        self._insist("load", {p: (self._specs[p], True) for p in self._parts}, _Patience(seconds))
        while turn := list(itertools.islice(windows, min(len(self._parts), _MOST_DEALERS))):
            while State.BUSY in (states := self._states(self._parts, _Patience(seconds))).values():
                time.sleep(_POLL_SECONDS)
            turns = {next(dealers): window for window in turn}
            if State.ABSENT in states.values() or not self._transport.deal(
                self.generation, turns, seconds
            ):
                break  # each shard then reads for itself what it still lacks
        patience = _Patience(seconds)
        self._insist("end_dealing", everyone, patience)
        while not self._are_loaded(self._parts, patience):
            time.sleep(_POLL_SECONDS)
            patience.renew()

    def ask(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Call a method that may safely run twice. Return every answer, or raise."""
        return self._ask(method, arguments, _Patience(self._timeout_seconds))

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """Return each shard's answer to the same call."""
        answers = self.ask(method, dict.fromkeys(self._parts, arguments))
        return [answers[part] for part in self._parts]

    def change(self, changes: Mapping[int, Change]) -> None:
        """Make a change on each of some shards. Unless one refuses it, it is made exactly once."""
        patience, spans = _Patience(self._timeout_seconds), self._journal.write(changes)
        calls = {p: (self.generation, self._journal.count(p), [changes[p]]) for p in changes}
        answers: dict[int, Any] = {}
        try:
            answers = self._transport.call("change", calls, patience.seconds_left())
        finally:  # even after an interrupt, since the calls may have gone out
            for part, span in spans.items():
                if not isinstance(answers.get(part), Refusal):
                    self._journal.commit(part, span)
        _raise_refusals(answers)
        unsure = [part for part, answer in answers.items() if isinstance(answer, Behind | NoAnswer)]
        try:
            self._ask("confirm", dict.fromkeys(unsure, ()), patience)
        except ShardUnavailableError as error:
            error.add_note("The change is kept: the shard makes it before it next answers.")
            raise

    def drop_others(self) -> None:
        """Free every other generation. A shard that is silent now does so after the next load."""
        with contextlib.suppress(ShardUnavailableError, StoreClosedError):
            self._insist("keep_only", self._everyone(), _Patience(self._timeout_seconds))

    def close(self) -> None:
        """Forget the changes."""
        self._journal.close()

    def _everyone(self) -> Arguments:
        return dict.fromkeys(self._parts, (self.generation,))

    def _ask(self, method: str, arguments: Arguments, patience: _Patience) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        while arguments:
            calls = {
                part: (self.generation, self._journal.count(part), method, values)
                for part, values in arguments.items()
            }
            answers |= self._insist("answer", calls, patience)
            arguments = {p: v for p, v in arguments.items() if isinstance(answers[p], Behind)}
            if arguments:
                self._restore(sorted(arguments), patience)
        return answers

    def _insist(self, method: str, arguments: Arguments, patience: _Patience) -> dict[int, Any]:
        """Send a call again and again, until each shard has answered."""
        answers: dict[int, Any] = {}
        while True:
            answers |= self._transport.call(method, arguments, patience.seconds_left())
            arguments = {p: v for p, v in arguments.items() if isinstance(answers[p], NoAnswer)}
            if not arguments:
                return answers
            for part in arguments:
                patience.note_failure(part, answers[part].failure)
            patience.pause(min(arguments), _PAUSE_SECONDS)

    def _states(self, parts: Iterable[int], patience: _Patience) -> dict[int, State]:
        return self._insist("state", dict.fromkeys(parts, (self.generation,)), patience)

    def _are_loaded(self, parts: Iterable[int], patience: _Patience) -> bool:
        """Return whether some shards have their rows. Any that has not begun reads them alone."""
        states = self._states(parts, patience)
        absent = [part for part, state in states.items() if state is State.ABSENT]
        self._insist("load", {part: (self._specs[part], False) for part in absent}, patience)
        return all(state is State.LOADED for state in states.values())

    def _restore(self, parts: Sequence[int], patience: _Patience) -> None:
        """Load shards that were replaced, and send them the changes that they lack."""
        while not self._are_loaded(parts, patience):
            patience.pause(parts[0], _POLL_SECONDS)
        for part in parts:
            with self._alone(part, patience):
                asking = {part: (self.generation, 0, "confirm", ())}
                made = self._insist("answer", asking, patience)[part]
                while isinstance(made, int) and made < self._journal.count(part):
                    call = self.generation, made, self._journal.read(part, made, _REPLAY_BYTES)
                    answers = self._transport.call("change", {part: call}, patience.seconds_left())
                    _raise_refusals(answers)
                    if isinstance(made := answers[part], NoAnswer):
                        patience.note_failure(part, made.failure)

    @contextlib.contextmanager
    def _alone(self, part: int, patience: _Patience) -> Iterator[None]:
        while not self._restoring[part].acquire(timeout=_PAUSE_SECONDS):
            patience.pause(part, 0)
        try:
            yield
        finally:
            self._restoring[part].release()


def _raise_refusals(answers: Mapping[int, Any]) -> None:
    for part, answer in answers.items():
        if isinstance(answer, Refusal):
            answer.error.add_note(f"raised in shard {part}")
            raise answer.error

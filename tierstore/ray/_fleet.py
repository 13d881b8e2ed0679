"""The shards of one generation, as the caller sees them: loaded, asked, changed and restored.

Every call says which generation it is for, and how many changes the shard must have made. A shard
that cannot honour that answers `Behind` and does nothing. It is then loaded, and given the changes
that it says it lacks. Changes are numbered, so no answer is stale and none is made twice.
"""

import array
import contextlib
import itertools
import os
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from tierstore._base.errors import StoreClosedError
from tierstore._base.files import explained
from tierstore._base.sizes import MIB
from tierstore.ray._cluster import Actors, Arguments, NoAnswer, ShardUnavailableError
from tierstore.ray._shard import Behind, KeyChange, LoadState, Refusal, ShardSpec
from tierstore.ray._shares import Window

# A request that crashes its shard would otherwise go on crashing every replacement.
_MOST_FAILURES = 5
# Each window that is read makes a piece for each shard.
_MOST_WINDOWS_AT_ONCE = 32
_REPLAY_BYTES = 16 * MIB
_POLL_SECONDS, _PAUSE_SECONDS = 0.005, 0.1


class _Deadline:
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


class _Journal:
    """Each shard's changes since the save, numbered from 0. One thread at a time may add to it.

    They lie in a file without a name, which only this process writes, so they take no memory and
    leave nothing behind.
    """

    def __init__(self, parts: int) -> None:
        self._file: BinaryIO | None = None
        self._spans = [array.array("q") for _ in range(parts)]  # start, stop, start, ...

    def count(self, part: int) -> int:
        """Return how many changes a shard must have made."""
        return len(self._spans[part]) // 2

    def write(self, changes: Mapping[int, KeyChange]) -> dict[int, tuple[int, int]]:
        """Store changes, and return for each what `commit` needs. Until then it does not count."""
        spans = {}
        with explained(f"cannot keep the change in {tempfile.gettempdir()}, so it was not made"):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            for part, change in changes.items():
                start = self._file.tell()
                pickle.dump(change, self._file, pickle.HIGHEST_PROTOCOL)
                spans[part] = start, self._file.tell()
            self._file.flush()
        return spans

    def commit(self, part: int, span: tuple[int, int]) -> None:
        """Make a written change the shard's next."""
        self._spans[part].extend(span)

    def read(self, part: int, first: int, most_bytes: int) -> list[KeyChange]:
        """Return a shard's changes from number `first`, until they pass `most_bytes`."""
        changes = []
        for number in range(first, self.count(part)):
            assert self._file is not None
            start, stop = self._spans[part][2 * number : 2 * number + 2]
            content = bytearray()
            while (position := start + len(content)) < stop:  # one read gives 2 GiB at most
                content += os.pread(self._file.fileno(), stop - position, position)
            changes.append(pickle.loads(content))
            if (most_bytes := most_bytes - len(content)) <= 0:
                break
        return changes

    def close(self) -> None:
        """Give the disk space back."""
        if self._file is not None:
            self._file.close()


class Fleet:
    """One generation's shards. Any threads may `ask`; one at a time may `load` or `change`."""

    def __init__(
        self,
        actors: Actors,
        specs: Sequence[ShardSpec],
        windows: Sequence[Window],
        timeout_seconds: float | None,
    ) -> None:
        self._actors, self._specs, self._timeout_seconds = actors, specs, timeout_seconds
        self._generation, self._parts = specs[0].generation, range(len(specs))
        self._windows, self.journal = windows, _Journal(len(specs))

    def check(self) -> None:
        """Have the shards check the whole save between them, with no time limit."""
        self._insist("check", {spec.part: (spec,) for spec in self._specs}, _Deadline(None))

    def load(self) -> None:
        """Have the shards read the windows in turns and scatter the rows, until all are loaded.

        That has no time limit, and for the first generation nor has any answer but the first.
        """
        self._tell("state", self._parts, _Deadline(self._timeout_seconds))
        seconds, windows = self._timeout_seconds if self._generation else None, iter(self._windows)
        self._insist("load", {spec.part: (spec, True) for spec in self._specs}, _Deadline(seconds))
        readers = itertools.cycle(self._parts)
        at_once = min(len(self._parts), _MOST_WINDOWS_AT_ONCE)
        while turn := {next(readers): window for window in itertools.islice(windows, at_once)}:
            if not self._scatter(turn, seconds):
                break  # each shard then reads for itself what it still lacks
        self._tell("end_scatter", self._parts, deadline := _Deadline(seconds))
        while self._restore(self._parts, deadline):
            time.sleep(_POLL_SECONDS)
            deadline.renew()

    def ask(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Ask one of a shard's questions, which may safely run twice. Return every answer."""
        answers: dict[int, Any] = {}
        deadline = _Deadline(self._timeout_seconds)
        while arguments:
            calls = {
                part: (self._generation, self.journal.count(part), method, values)
                for part, values in arguments.items()
            }
            answers |= self._insist("answer", calls, deadline)
            arguments = {p: v for p, v in arguments.items() if isinstance(answers[p], Behind)}
            self._catch_up(list(arguments), deadline)
        return answers

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """Return each shard's answer to the same question."""
        answers = self.ask(method, dict.fromkeys(self._parts, arguments))
        return [answers[part] for part in self._parts]

    def change(self, changes: Mapping[int, KeyChange]) -> None:
        """Make a change on each of some shards. Unless one refuses it, it is made exactly once."""
        deadline, spans = _Deadline(self._timeout_seconds), self.journal.write(changes)
        calls = {p: (self._generation, self.journal.count(p), [changes[p]]) for p in changes}
        answers: dict[int, Any] = {}
        try:
            answers = self._actors.call("change", calls, deadline.seconds_left())
        finally:  # even after an interrupt, since the calls may have gone out
            for part, span in spans.items():
                if not isinstance(answers.get(part), Refusal):
                    self.journal.commit(part, span)
        _raise_refusals(answers)
        try:
            self._catch_up([part for part in answers if answers[part] is not None], deadline)
        except ShardUnavailableError as error:
            error.add_note("The change is kept: the shard makes it before it next answers.")
            raise

    def drop_others(self) -> None:
        """Free every other generation. A shard that is silent now does so after the next load."""
        with contextlib.suppress(ShardUnavailableError, StoreClosedError):
            self._tell("keep_only", self._parts, _Deadline(self._timeout_seconds))

    def _scatter(self, turn: Mapping[int, Window], seconds: float | None) -> bool:
        """Scatter windows once the shards have used up the last. Return whether all got them."""
        while LoadState.BUSY in (states := self._tell("state", self._parts, _Deadline(seconds))):
            time.sleep(_POLL_SECONDS)
        is_awaited = LoadState.ABSENT not in states
        return is_awaited and self._actors.scatter(self._generation, turn, seconds)

    def _catch_up(self, parts: Sequence[int], deadline: _Deadline) -> None:
        while parts and (parts := self._restore(parts, deadline)):
            deadline.pause(parts[0], _POLL_SECONDS)

    def _restore(self, parts: Sequence[int], deadline: _Deadline) -> list[int]:
        """Return the shards that are behind, having sent each the next thing that it lacks."""
        behind = []
        for part, state in zip(parts, self._tell("state", parts, deadline), strict=True):
            if state is LoadState.ABSENT:  # it reads its rows alone
                self._insist("load", {part: (self._specs[part], False)}, deadline)
            elif isinstance(state, int):
                if not (changes := self.journal.read(part, state, _REPLAY_BYTES)):
                    continue
                call = {part: (self._generation, state, changes)}
                _raise_refusals(self._insist("change", call, deadline))
            behind.append(part)
        return behind

    def _tell(self, method: str, parts: Sequence[int], deadline: _Deadline) -> list[Any]:
        """Call a method that takes only the generation."""
        answers = self._insist(method, dict.fromkeys(parts, (self._generation,)), deadline)
        return [answers[part] for part in parts]

    def _insist(self, method: str, arguments: Arguments, deadline: _Deadline) -> dict[int, Any]:
        """Send a call again and again, until each shard has answered."""
        answers: dict[int, Any] = {}
        while True:
            answers |= self._actors.call(method, arguments, deadline.seconds_left())
            arguments = {p: v for p, v in arguments.items() if isinstance(answers[p], NoAnswer)}
            if not arguments:
                return answers
            for part in arguments:
                deadline.note_failure(part, answers[part].failure)
            deadline.pause(min(arguments), _PAUSE_SECONDS)


def _raise_refusals(answers: Mapping[int, Any]) -> None:
    for part, answer in answers.items():
        if isinstance(answer, Refusal):
            answer.error.add_note(f"raised in shard {part}")
            raise answer.error

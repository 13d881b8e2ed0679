"""A thread that takes commands in turn. A signal ends a caller's wait, never its command."""

import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tierstore._base.errors import StoreClosedError

logger = logging.getLogger("tierstore")
_Result = TypeVar("_Result")
_CHECK_SECONDS = 0.05


class Command(Generic[_Result]):
    """Work for a `CommandThread`, and what has come of it."""

    # Queues and not Events or Futures: an exception from a signal handler can leave their locks
    # held, and the collector may need one on a thread that already has it.
    def __init__(self, work: Callable[[], _Result]) -> None:
        self.work: Callable[[], _Result] | None = work
        self.reply: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run(self) -> None:
        """Do the work, unless it was dropped, and reply."""
        work, self.work = self.work, None
        try:
            self.reply.put((work and work(), None))
        except BaseException as error:
            self.reply.put((None, error))
        finally:
            del self, work  # the traceback has this frame, and must not keep itself alive

    def result(self, check: Callable[[], None] | None = None) -> _Result:
        """Wait for the reply, and return what the work returned, or raise what it raised.

        `check` is called now and then meanwhile. If it raises, work that has not begun is dropped.
        """
        while True:
            with contextlib.suppress(queue.Empty):
                result, error = self.reply.get(timeout=check and _CHECK_SECONDS)
                break
            assert check is not None
            try:
                check()
            except Exception:
                self.work = None
                raise
        if error is None:
            return result  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error


class CommandThread:
    """Starts at `start`, or else at its first command."""

    def __init__(self, name: str) -> None:
        self._name = f"tierstore-{name}"
        self._commands: queue.SimpleQueue[Command[Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._turn = threading.RLock()
        self._runner: int | None = None
        self._chore: Callable[[], float] | None = None
        self._due_at = 0.0
        self._has_ended = False

    @property
    def is_current(self) -> bool:
        """Whether the caller is a command of this thread."""
        return self._runner == threading.get_ident()

    def repeat(self, chore: Callable[[], float], seconds: float) -> None:
        """Run `chore` between commands: after `seconds`, and then as long after as it returns."""
        self._chore, self._due_at = chore, time.monotonic() + seconds
        self.start()

    def start(self) -> None:
        """Start now. An exception from a signal handler is not safe while a thread starts."""
        self.submit(lambda: None)

    def stop_repeating(self) -> None:
        """Run the chore no more."""
        self._chore = None

    def submit(self, work: Callable[[], _Result]) -> Command[_Result]:
        """Have `work` run on this thread, after the commands given so far."""
        self._commands.put(command := Command(work))
        if self._has_ended:
            self._refuse_waiting()
        elif sys.is_finalizing():  # no other thread will run again
            command.run()
        elif self._thread is None:
            try:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            except RuntimeError:  # at the thread limit or at exit, the caller does the work
                self._run(command.run)
        return command

    def call(self, work: Callable[[], _Result], check: Callable[[], None] | None = None) -> _Result:
        """Return the `Command.result` of `work` on this thread, which may be the caller's."""
        return work() if self.is_current else self.submit(work).result(check)

    def post(self, work: Callable[[], None]) -> None:
        """Have `work` run on this thread, without waiting for it."""
        self.submit(lambda: self._logging_errors(work))

    def stop(self) -> None:
        """Run the commands given so far, and refuse all later ones."""
        self._chore = None
        self._commands.put(None)
        if self._thread is None:
            self._has_ended = True

    def join(self, seconds: float | None = None) -> bool:
        """Wait for a stopped thread, unless it is the caller's. Returns whether it has ended."""
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join(seconds)
        return self._has_ended

    def _serve(self) -> None:
        while True:
            chore, seconds = self._chore, self._due_at - time.monotonic()
            if chore is not None and seconds <= 0:
                self._run(lambda: self._do_chore(chore))  # noqa: B023 - it runs at once
                seconds = self._due_at - time.monotonic()
            try:
                command = self._commands.get(timeout=chore and max(seconds, 0))
            except queue.Empty:
                continue
            if command is None:
                break
            self._run(command.run)
            del command  # or its arguments would live until the next
        self._has_ended = True
        self._refuse_waiting()

    def _run(self, work: Callable[[], None]) -> None:
        with self._turn:  # callers that race, or are interrupted, may each have started a thread
            self._runner = threading.get_ident()
            try:
                work()
            finally:
                self._runner = None

    def _do_chore(self, chore: Callable[[], float]) -> None:
        seconds = self._logging_errors(chore)
        self._due_at = time.monotonic() + (1.0 if seconds is None else seconds)

    def _logging_errors(self, work: Callable[[], _Result]) -> _Result | None:
        """Run work that nobody waits for."""
        try:
            return work()
        except BaseException:
            logger.exception("the thread %s met an error", self._name)
            return None

    def _refuse_waiting(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if (command := self._commands.get_nowait()) is not None:
                    command.reply.put((None, StoreClosedError("the store is closed")))
        self._commands.put(None)  # for any second thread

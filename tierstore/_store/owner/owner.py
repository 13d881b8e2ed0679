"""The one party that changes a store. Callers hand it commands, and wait.

It has three threads. *changes* alone writes to the segment.
*epochs* runs the policy, which may hang. *files* does saves and reloads, which take long. The last
two hand their writes to the first.
"""

import contextlib
import copy
import functools
import logging
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore import policies
from tierstore._base.errors import (
    CapacityError,
    InvalidTypeError,
    InvalidValueError,
    StoreClosedError,
    UnsupportedError,
)
from tierstore._base.sizes import format_size
from tierstore._engine.engine import LatencySource
from tierstore._engine.protocol import Layout, Policy
from tierstore._memory.slots import State
from tierstore._store.commands import CommandThread
from tierstore._store.options import Options
from tierstore._store.owner.epochs import Epochs
from tierstore._store.owner.generation import Generation
from tierstore._store.owner.over_file import GenerationOverFile
from tierstore._store.owner.updates import Updates
from tierstore._store.reader.follower import Follower
from tierstore._store.reader.reader import Reader
from tierstore._store.saving import Contents, read_store
from tierstore._store.segment.names import SharedName
from tierstore._store.table import check_tables, for_each_chunk
from tierstore._store.tier import Tier, is_file_tier, resolve_tiers

logger = logging.getLogger("tierstore")
# A reload waits so long for readers to leave the old model, and longer if it needs that memory.
_LEAVING_SECONDS, _NEEDED_FACTOR = 1.0, 30
_FREEING_SECONDS = 0.1
_open_owners: "weakref.WeakSet[Owner]" = weakref.WeakSet()


class Owner:
    """Builds the first generation on the caller's thread, and from then on takes commands."""

    def __init__(
        self,
        contents: Contents,
        tiers: Sequence[Tier] | None,
        policy: str | Policy,
        options: Options,
        share: str | None = None,
        latencies: LatencySource | None = None,
    ) -> None:
        self._name = name = None if share is None else SharedName(share)
        self.reader = Reader(options) if name is None else Follower(options, name, is_owners=True)
        """This process's, which is given each generation. Once it refuses calls, so does this."""
        tiers, policy = resolve_tiers(tiers), policies.make_policy(policy)
        if getattr(policy, "needs_foresight", False) and latencies is None:
            raise InvalidValueError(
                f"the policy {type(policy).__name__} must know the next epoch, "
                "so it runs only in a replay"
            )
        self._policy = policy = _unshared(policy)
        self._files, self._changes = CommandThread("files"), CommandThread("changes")
        kind = GenerationOverFile if is_file_tier(tiers[-1]) else Generation
        self._new_generation = functools.partial(kind, self.reader, self._changes, latencies)
        self._replaced: list[Generation] = []
        """Those that are no longer served, and that attached processes may still be reading."""
        with contextlib.ExitStack() as stack:
            if name is not None:
                name.claim(discard_changes=options.discard_changes)
                stack.callback(name.release)
            generation = self._new_generation(contents, tiers, policy)
            stack.callback(generation.close)
            self._publish(generation)
            self.epochs = Epochs(self.reader, self._changes, generation)
            for thread in (self._changes, self.epochs.thread, self._files):
                stack.callback(thread.stop)
                thread.start()
            stack.pop_all()
        _open_owners.add(self)
        for tier, capacity in zip(tiers, generation.engine.layout.capacity_bytes, strict=True):
            label = " (emulated in ordinary memory)" if tier.emulated else ""
            logger.info("tier %r%s holds up to %s", tier.name, label, format_size(capacity))

    @property
    def generation(self) -> Generation:
        """The tables being served."""
        return self.epochs.generation

    def change(self, work: Callable[[Updates], None]) -> None:
        """Have `work` change the tables being served, and start again if a reload came between."""
        while True:
            generation = self.generation
            try:
                return work(generation.updates)
            except StoreClosedError:
                if generation is self.generation:
                    raise

    def save(self, path: str | os.PathLike[str], state: NDArray[np.uint8] | None) -> str:
        """Do `Snapshot.save` with the rows as they are now. An interrupted caller abandons it."""
        is_wanted = True

        def command() -> str:
            heat, generation = self.epochs.heat(), self.generation
            with generation.updates.saving(lambda: is_wanted) as snapshot:
                hot_pages = None if heat is None else generation.hot_pages(heat)
                return snapshot.save(path, state, heat, hot_pages)

        self.epochs.check_caller("save")
        try:
            return self._files.call(command)
        finally:
            is_wanted = False

    def resize(self, name: object, capacity: object) -> None:
        """Give a tier another capacity, and move pages until the policy is content."""

        def command() -> None:
            generation = self.generation
            self._lay_out(*generation.provision.resized(generation.engine.layout, name, capacity))

        self.epochs.check_caller("resize")
        # Behind any reload, which would otherwise build on the old capacity.
        self._files.call(lambda: self.epochs.call(command))

    def reload(self, source: object, atomic: bool) -> None:
        """Serve the tables of a save or of a mapping from now on."""

        def command() -> None:
            self.reader.check_open()
            serve = self._replace if atomic else self._stream
            if isinstance(source, Mapping):
                return serve(Contents(check_tables(source)))
            if not isinstance(source, str | bytes | os.PathLike):
                raise InvalidTypeError(
                    "source must be a save's path or map names to tables, "
                    f"and is a {type(source).__name__}"
                )
            last = self.generation.provision.tiers[-1]
            with read_store(source, direct=last.direct) as saved:
                if atomic and last.in_place:  # or a lookup would be the first to meet a bad block
                    for_each_chunk("checking", saved.tables, self.reader.check_open)
                serve(saved.contents())

        self.epochs.check_caller("reload")
        self._files.call(command)

    def close(self, *, wait: bool) -> None:
        """After the reader: let a running save end, and give everything back. Safe to repeat."""
        _open_owners.discard(self)
        self.generation.memory.gives_up = True
        self._files.post(self._release)
        self._files.stop()
        # A policy that closes its store is on top of an epoch, which a save may be waiting for.
        if wait and not self.epochs.thread.is_current:
            self._files.join()

    def leave_name(self) -> None:
        """At exit: begin no more epochs, and remove the name. This process can still read."""
        self.epochs.thread.stop_repeating()
        if self._name is not None:
            self._name.release()

    def _stream(self, contents: Contents) -> None:
        if contents.state or self.generation.segment.manifest.version:
            raise UnsupportedError(
                "a whole model, with its dense layers, can only be swapped at once: "
                "reload without atomic=False (or --stream)"
            )
        self.generation.updates.stream(contents.tables, self.reader.check_open)

    def _replace(self, contents: Contents) -> None:
        earlier, heat = self.generation, self.epochs.carried_heat(contents.tables, contents.heat)
        # The policy goes on with the old tables during the load, and is left alone if that fails.
        try:
            later = self._new_generation(
                contents._replace(heat=heat), earlier.provision.tiers, policies.Static(), earlier
            )
        except CapacityError as error:
            cure = "" if contents.state else "; atomic=False does not"
            raise CapacityError(f"{error}. An atomic reload holds both models{cure}") from error

        def switch() -> NDArray[np.int64]:
            with self.epochs.restarting(later, later.engine.layout, heat):
                self._changes.call(lambda: self._switch(earlier, later))
            return earlier.engine.layout.page_bytes @ earlier.engine.resident_pages

        try:
            held_bytes = self.epochs.call(switch)
        finally:
            self._replaced.append(unserved := earlier if self.generation is later else later)
            self._wait_until_free(unserved, _LEAVING_SECONDS)
        if grown := later.provision.grown(later.engine.layout, held_bytes):
            self._take_over(grown, earlier)

    def _take_over(self, layout: Layout, replaced: Generation) -> None:
        """Grow into a replaced model's memory. The reload has succeeded, even if this fails."""
        obstacle: object = "an attached process still holds it"
        if self._wait_until_free(replaced, _NEEDED_FACTOR * _LEAVING_SECONDS):
            try:
                tiers = self.generation.provision.tiers
                return self.epochs.call(lambda: self._lay_out(tiers, layout))
            except Exception as error:
                obstacle = error
        if self.reader.refusal is None:
            logger.warning("the new model could not take over the old one's memory: %s", obstacle)

    def _lay_out(self, tiers: tuple[Tier, ...], layout: Layout) -> None:
        generation = self.generation
        with self.epochs.restarting(generation, layout):
            generation.provision.tiers = tiers
        resident_pages = generation.engine.resident_pages
        generation.updates.run(lambda: generation.memory.trim(resident_pages))

    def _switch(self, earlier: Generation, later: Generation) -> None:
        self.reader.check_open()
        later.inherit(earlier)
        self._publish(later)
        self.epochs.generation = later
        earlier.segment.readers.announce(State.REPLACED)

    def _publish(self, generation: Generation) -> None:
        if self._name is not None:
            assert generation.segment.regions.file is not None
            self._name.publish(generation.segment.regions.file)
        self.reader.switch(generation.lookups)

    def _wait_until_free(self, replaced: Generation, seconds: float) -> bool:
        """Return whether a replaced model is freed in time. If not, it is freed later."""
        deadline = time.monotonic() + seconds
        self._files.repeat(self._free_replaced, _FREEING_SECONDS)
        while True:
            self._free_replaced()
            is_free = replaced not in self._replaced
            if is_free or time.monotonic() >= deadline or self.reader.refusal:
                return is_free
            time.sleep(_FREEING_SECONDS / 10)

    def _free_replaced(self) -> float:
        serving = self.generation
        self._replaced = [each for each in self._replaced if not each.try_to_free(serving)]
        attached = sum(each.segment.readers.attached() for each in self._replaced)
        serving.segment.counters["outdated_processes"] = attached
        if not self._replaced:
            self._files.stop_repeating()
        return _FREEING_SECONDS

    def _release(self) -> None:
        generation = self.generation
        self._files.stop_repeating()
        self.reader.detach()  # a reload may have ended since `close` began
        self._changes.stop()
        self._changes.join()
        self.leave_name()
        generation.segment.readers.announce(State.ORPHANED)
        self.epochs.close()
        while self._replaced:
            self._replaced.pop().close()
        generation.close()
        if self._name is not None:
            self._name.clear_if_abandoned()  # if the last reader has left since `leave_name`


def _unshared(policy: Policy) -> Policy:
    """Keep a second store from starting anew the policy object that an open store is using."""
    if all(owner._policy is not policy for owner in list(_open_owners)):
        return policy
    kind = type(policy)
    if kind.__module__.startswith(f"{policies.__name__}."):
        return copy.copy(policy)  # these make all their state in start()
    logger.warning("two open stores share one %s object, and so its state", kind.__name__)
    return policy


os.register_at_fork(after_in_child=_open_owners.clear)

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
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tierstore import policies
from tierstore._base.errors import CapacityError, InvalidValueError, UnsupportedError
from tierstore._base.formats import Packed
from tierstore._base.sizes import format_size
from tierstore._engine.engine import LatencySource
from tierstore._engine.heat import Heat
from tierstore._engine.protocol import Layout, Policy
from tierstore._memory.slots import State
from tierstore._store.commands import CommandThread
from tierstore._store.owner import provisioning, reloading
from tierstore._store.owner.epochs import Epochs
from tierstore._store.owner.generation import Generation, Setting
from tierstore._store.owner.loading import for_each_chunk
from tierstore._store.owner.snapshots import Snapshot, save_segment
from tierstore._store.owner.updates import Updates
from tierstore._store.reader.reader import Reader
from tierstore._store.saving import ModelState
from tierstore._store.segment.names import SharedName
from tierstore._store.table import Table
from tierstore._store.tier import Tier
from tierstore.policies import Static

logger = logging.getLogger("tierstore")
# A reload waits so long for readers to leave the old model, and longer if it needs that memory.
_LEAVING_SECONDS, _NEEDED_FACTOR = 1.0, 30
_FREEING_SECONDS = 0.1
_open_owners: "weakref.WeakSet[Owner]" = weakref.WeakSet()


class Owner:
    """Builds the first generation on the caller's thread, and from then on takes commands."""

    def __init__(
        self,
        reader: Reader,
        name: SharedName | None,
        tables: Mapping[str, Table],
        tiers: Sequence[Tier],
        policy: Policy,
        heat: Heat | None,
        state: ModelState | None,
        latencies: LatencySource | None,
    ) -> None:
        if getattr(policy, "needs_foresight", False) and latencies is None:
            raise InvalidValueError(
                f"the policy {type(policy).__name__} must know the next epoch, "
                "so it runs only in a replay"
            )
        self._policy = policy = _unshared(policy)
        self._files, self._changes = CommandThread("files"), CommandThread("changes")
        self._setting = Setting(reader, name, self._changes, latencies)
        self._replaced: list[reloading.Replaced] = []
        with contextlib.ExitStack() as stack:
            if name is not None:
                name.claim(discard_changes=reader.options.discard_changes)
                stack.callback(name.release)
            generation = Generation(self._setting, tables, tiers, policy, heat, state)
            stack.callback(generation.close)
            self._publish(generation)
            self.epochs = Epochs(self._setting, generation)
            for thread in (self._changes, self.epochs.thread, self._files):
                stack.callback(thread.stop)
                thread.start()
            stack.pop_all()
        self.updates = Updates(self._changes, self.epochs)
        _open_owners.add(self)
        for tier, capacity in zip(tiers, generation.engine.layout.capacity_bytes, strict=True):
            label = " (emulated in ordinary memory)" if tier.emulated else ""
            logger.info("tier %r%s holds up to %s", tier.name, label, format_size(capacity))

    @property
    def generation(self) -> Generation:
        """The tables being served."""
        return self.epochs.generation

    def save(self, path: str | os.PathLike[str], state: NDArray[np.uint8] | None) -> str:
        """Do `save_segment` with the rows as they are now. An interrupted caller abandons it."""
        is_wanted = True

        def read(snapshot: Snapshot, name: str, start: int, stop: int) -> Packed:
            if not is_wanted:
                raise InterruptedError("the save was abandoned")
            return snapshot.read(name, start, stop)

        def command() -> str:
            heat, segment = self.epochs.heat(), self.generation.segment
            with self.updates.settling(), self.updates.snapshot() as snapshot:
                rows = functools.partial(read, snapshot)
                return save_segment(path, segment, heat, snapshot.keys, rows, state)

        self.epochs.check_caller("save")
        try:
            return self._files.call(command)
        finally:
            is_wanted = False

    def resize(self, name: object, capacity: object) -> None:
        """Give a tier another capacity, and move pages until the policy is content."""

        def command() -> None:
            generation = self.generation
            tiers, layout = provisioning.resized(
                generation.tiers, generation.shapes, generation.engine.layout, name, capacity
            )
            generation.check_growth(layout)
            self._lay_out(tiers, layout)

        self.epochs.check_caller("resize")
        # Behind any reload, which would otherwise build on the old capacity.
        self._files.call(lambda: self.epochs.call(command))

    def reload(self, source: object, atomic: bool) -> None:
        """Serve other tables from now on."""

        def command() -> None:
            check_open, tiers = self._setting.check_open, self.generation.tiers
            check_open()
            with reloading.opened(source, tiers) as (tables, saved_heat, state):
                if not atomic:
                    if state or self.generation.segment.manifest.version:
                        raise UnsupportedError(
                            "a whole model, with its dense layers, can only be swapped at once: "
                            "reload without atomic=False (or --stream)"
                        )
                    return reloading.stream(self.generation, tables, self.updates, check_open)
                # Or a lookup would be the first to meet a bad block. Arrays have no checksums.
                if tiers[-1].in_place and not isinstance(source, Mapping):
                    for_each_chunk("checking", tables, check_open)
                self._replace(tables, saved_heat, state)

        self.epochs.check_caller("reload")
        self._files.call(command)

    def close(self, *, wait: bool) -> None:
        """Let a running save end, and then give everything back. Safe to repeat."""
        _open_owners.discard(self)
        self._setting.is_closing = True
        self.generation.memory.gives_up = True
        self._files.stop(self._release)
        # A policy that closes its store is on top of an epoch, which a save may be waiting for.
        if wait and not self.epochs.thread.is_current:
            self._files.join()

    def leave_name(self) -> None:
        """At exit: begin no more epochs, and remove the name. This process can still read."""
        self.epochs.thread.stop_repeating()
        if (name := self._setting.name) is not None:
            name.release()

    def _replace(
        self, tables: Mapping[str, Table], saved_heat: Heat | None, state: ModelState | None
    ) -> None:
        earlier = self.generation
        heat = reloading.carried_heat(self.epochs, tables, saved_heat)
        # The policy goes on with the old tables during the load, and is left alone if that fails.
        try:
            later = Generation(self._setting, tables, earlier.tiers, Static(), heat, state, earlier)
        except CapacityError as error:
            cure = "" if state else "; atomic=False does not"
            raise CapacityError(f"{error}. An atomic reload holds both models{cure}") from error
        replaced = reloading.Replaced(earlier)

        def switch() -> NDArray[np.int64]:
            with self.epochs.restarting(later, later.engine.layout, heat):
                self._changes.call(lambda: self._switch(replaced, later))
            return earlier.engine.layout.page_bytes @ earlier.engine.resident_pages

        try:
            held_bytes = self.epochs.call(switch)
        finally:
            unserved = replaced if self.generation is later else reloading.Replaced(later)
            self._replaced.append(unserved)
            self._wait_until_free(unserved, _LEAVING_SECONDS)
        if grown := provisioning.grown(later.tiers, later.engine.layout, held_bytes):
            self._take_over(grown, replaced)

    def _take_over(self, layout: Layout, replaced: reloading.Replaced) -> None:
        """Grow into a replaced model's memory. The reload has succeeded, even if this fails."""
        obstacle: object = "an attached process still holds it"
        if self._wait_until_free(replaced, _NEEDED_FACTOR * _LEAVING_SECONDS):
            try:
                return self.epochs.call(lambda: self._lay_out(self.generation.tiers, layout))
            except Exception as error:
                obstacle = error
        if not self._setting.is_closing:
            logger.warning("the new model could not take over the old one's memory: %s", obstacle)

    def _lay_out(self, tiers: tuple[Tier, ...], layout: Layout) -> None:
        generation = self.generation
        with self.epochs.restarting(generation, layout):
            generation.tiers = tiers
        resident_pages = generation.engine.resident_pages
        generation.change(lambda memory: memory.trim(resident_pages))

    def _switch(self, replaced: reloading.Replaced, later: Generation) -> None:
        earlier = replaced.generation
        self._setting.check_open()
        later.engine.inherit(earlier.engine)
        later.segment.counters.copy_from(later.engine)
        reloading.carry_counts(earlier.segment, later.segment)
        replaced.carry_lookups(later.segment)
        self._publish(later)
        self.epochs.generation = later
        earlier.segment.readers.announce(State.REPLACED)

    def _publish(self, generation: Generation) -> None:
        if (name := self._setting.name) is not None:
            assert generation.segment.regions.file is not None
            name.publish(generation.segment.regions.file)
        self._setting.reader.switch(generation.lookups)

    def _wait_until_free(self, replaced: reloading.Replaced, seconds: float) -> bool:
        """Return whether a replaced model is freed in time. If not, it is freed later."""
        deadline = time.monotonic() + seconds
        self._files.repeat(self._free_replaced, _FREEING_SECONDS)
        while True:
            self._free_replaced()
            is_free = replaced not in self._replaced
            if is_free or time.monotonic() >= deadline or self._setting.is_closing:
                return is_free
            time.sleep(_FREEING_SECONDS / 10)

    def _free_replaced(self) -> float:
        serving = self.generation.segment
        self._replaced = [each for each in self._replaced if not each.try_to_free(serving)]
        attached = (each.generation.segment.readers.attached() for each in self._replaced)
        serving.counters["outdated_processes"] = sum(attached)
        if not self._replaced:
            self._files.stop_repeating()
        return _FREEING_SECONDS

    def _release(self) -> None:
        generation = self.generation
        self._files.stop_repeating()
        self._setting.reader.detach()  # a reload may have ended since `close` began
        self._changes.stop()
        self._changes.join()
        self.leave_name()
        generation.segment.readers.announce(State.ORPHANED)
        self.epochs.close()
        while self._replaced:
            self._replaced.pop().generation.close()
        generation.close()
        if (name := self._setting.name) is not None:
            name.clear_if_abandoned()  # if the last reader has left since `leave_name`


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

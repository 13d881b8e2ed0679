"""The one module through which tests of behaviour reach inside a store.

Make a fault from outside where you can: with a file, a limit, a signal or a policy. What is here
cannot be made or seen that way. Each function imports what it touches, so a change to one private
part fails only the tests that need it, and is mended here.
"""

import contextlib
import ctypes
import functools
import os

# Faults


def limit_memory(monkeypatch, size_bytes):
    """Have the machine report this much available memory."""
    monkeypatch.setattr("tierstore._memory.linux.available_memory_bytes", lambda: size_bytes)


def limit_first_tier(monkeypatch, size_bytes):
    """Have the next model that is loaded find only this much room in the first of two tiers."""
    target = "tierstore._store.owner.provisioning.Provision._capacities"
    monkeypatch.setattr(target, lambda *_: [size_bytes, None])


def fail_to_grow(monkeypatch, error):
    """Raise `error` when a tier is given another capacity."""

    def fail(*_):
        raise error

    monkeypatch.setattr("tierstore._store.owner.owner.Owner._lay_out", fail)


def before_each_wave(monkeypatch, function, *, wave_pages=None):
    """Call `function` before each wave of page copies, which has at most `wave_pages`."""
    from tierstore._memory.memory import TieredMemory

    _call_before(monkeypatch, TieredMemory, "_run_wave", function)
    if wave_pages is not None:
        monkeypatch.setattr("tierstore._memory.memory._WAVE_PAGES", wave_pages)


def before_each_saved_chunk(monkeypatch, function):
    """Call `function`, on the saving thread, before a save reads each megabyte or so of rows."""
    from tierstore._store.owner.updates import Snapshot

    _call_before(monkeypatch, Snapshot, "_read", function)


def before_each_streamed_chunk(monkeypatch, function):
    """Call `function` before a streamed reload writes each chunk."""
    from tierstore._store.owner.updates import Updates

    _call_before(monkeypatch, Updates, "_stream_chunk", function)


def stop_in_a_lookup(store):
    """Count a reader inside `store`, as if its process had stopped there. Returns how to resume."""
    slots = _segment(store).readers
    slots._gates[slots.own, 1, :2] = 1
    return slots.forget_readers


def lend_no_frames(monkeypatch):
    """Let no tier take more memory in place of the frames that a stopped reader holds."""
    monkeypatch.setattr("tierstore._memory.memory.BORROWED_BYTES", 0)


def may_race_with_close(filename):
    """Return whether a source file has code that takes locks on the caller's thread."""
    names = "store commands owner/owner owner/updates reader/reader reader/threads reader/lookups"
    return filename.endswith(tuple(f"_store/{name}.py" for name in names.split()))


# A file tier


def report_alignment(monkeypatch, size_bytes):
    """Have every file system ask for direct I/O in multiples of this, as ZFS does."""
    monkeypatch.setattr("tierstore._flash.files._alignment", lambda _: size_bytes)


@contextlib.contextmanager
def failing_reads(store):
    """Have the first file of a store's tier give a real EIO, as the start of this one does."""
    descriptor = _segment(store).file_tier.layout.files[0].descriptor
    good = os.dup(descriptor)
    with open("/proc/self/mem", "rb") as failing:
        os.dup2(failing.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(good, descriptor)
        os.close(good)


def before_each_first_read(monkeypatch, function):
    """Call `function`, on the thread that reads ahead, before each batch that fills memory."""
    from tierstore._flash.tier import FileTier

    _call_before(monkeypatch, FileTier, "read_first_pages", function)


def before_each_step_of_a_write(monkeypatch, function):
    """Call `function` before an update publishes a batch, writes it, and withdraws it."""
    from tierstore._flash.tier import FileTier

    _call_before(monkeypatch, FileTier, "_turn_patches", function)
    _call_before(monkeypatch, FileTier, "_write", function)


def recent_reads(store):
    """Return the bytes of the log of recent reads, for a test to spoil."""
    return _segment(store).file_tier._region["log"].view("u1")


def shrink_file_buffers(monkeypatch):
    """Make the log of recent reads wrap, and an update take many batches."""
    monkeypatch.setattr("tierstore._flash.layout._MOST_LOG_BYTES", 1 << 20)
    monkeypatch.setattr("tierstore._flash.tier.MOST_PATCHES", 100)


def track_few_pages(monkeypatch):
    """Have even a small model track only about three times its pages in memory."""
    from tierstore._engine.tracking import Tracker

    monkeypatch.setattr(Tracker, "__init__", functools.partialmethod(Tracker.__init__, least=0))


def limit_addresses(monkeypatch):
    """Have a store reserve no addresses to grow into, as under ``ulimit -v``."""
    monkeypatch.setattr("tierstore._memory.linux.addresses_are_limited", lambda: True)


def swap_out_changed_pages(monkeypatch):
    """Have the kernel report the changed pages of private mappings as swapped out."""
    from tierstore._memory import linux

    def swapped(each):
        details = each.details.replace("Swap:", "Gone:").replace("Anonymous:", "Swap:")
        return each._replace(details=details)

    mappings = linux.mappings
    monkeypatch.setattr(linux, "mappings", lambda: list(map(swapped, mappings())))


def fill_in_small_batches(monkeypatch, size_bytes):
    monkeypatch.setattr("tierstore._store.owner.over_file._BATCH_BYTES", size_bytes)


def promote_in_small_batches(monkeypatch):
    monkeypatch.setattr("tierstore._memory.memory._BATCH_PAGES", 100)


def copy_hot_pages_of_small_models(monkeypatch):
    monkeypatch.setattr("tierstore._store.owner.over_file._LEAST_COPIED_MODEL_BYTES", 0)


def hot_copy_of(path):
    """Return the offset and the size of a save's copy of its hot pages."""
    from tierstore._store.save_format import HOT_COPY, read_header

    with open(path, "rb") as file:
        section = read_header(file.read, path)[1][HOT_COPY]
    return section.offset, section.data_bytes


def finish_prefetches(store):
    store._reader.prefetcher.call(lambda: None)


def waiting_hint_bytes(store):
    return sum(store._reader._waiting_bytes.copy())


def watch_closing(store):
    """Return a function that says whether the store's owner has begun to close."""
    memory = _memory(store)
    return lambda: memory.gives_up


def counts_of_an_epoch(store):
    """Run an epoch, and return the counts that the policy was shown."""
    return store._owner.epochs.run().traffic.counts


def report_compiling(function):
    """From now on, call `function` with each function that is compiled or loaded from the cache."""
    from tierstore._base import jit

    load = jit._Cache.load_overload
    jit._Cache.load_overload = lambda *given: function(given[0]._function) or load(*given)


def table_of_parts(parts, scales):
    """Return an FP8 table as a checkpoint gives it: values in `parts`, and their scales apart."""
    import numpy as np

    from tierstore._base.formats import FP8
    from tierstore._base.shapes import table_shape
    from tierstore._store.table import Table

    values = np.concatenate(parts)
    rows = FP8.assemble(values, np.broadcast_to(scales.reshape(-1, 1), (len(values), 1)))
    shape = table_shape(*values.shape, "fp8")
    return Table._from_reader(shape, lambda a, b: rows[a:b], source=parts, scales=scales)


def read_rows_at(store, addresses):
    """Have lookups read each table's rows, in order, from an address of the test's."""
    _segment(store).page_tables.records["origin"] = addresses


# Safeguards taken out, to show that the stress test notices


def reuse_frames_at_once(monkeypatch):
    """Take out the wait for running lookups before a frame is used again."""
    monkeypatch.setattr("tierstore._memory.slots.Slots.wait", lambda *_: True)


def hide_reloads_from_readers(monkeypatch):
    """Take out the notice to other processes that a model has been replaced."""
    monkeypatch.setattr("tierstore._memory.slots.Slots.announce", lambda *_: True)
    # Or a reload would wait until readers had found it by themselves.
    monkeypatch.setattr("tierstore._store.owner.owner._LEAVING_SECONDS", 0)


def let_versions_mix(monkeypatch):
    """Take out what keeps a served model's dense layers and its rows of one version."""
    from tierstore._store.reader.follower import Follower

    monkeypatch.setattr("tierstore._store.internal.PinnedReader", Follower)
    monkeypatch.setattr("tierstore.torch._saves.check_dense_layers", lambda *_: None)


# Smaller sizes and shorter waits, so that a quick test meets what a large store does


def shrink_slabs(monkeypatch, size_bytes=None):
    """Make slabs of `size_bytes`, or of one page of the system, in place of a huge page."""
    target = "tierstore._memory.backing.Backing.alignment_bytes"
    monkeypatch.setattr(target, size_bytes or os.sysconf("SC_PAGE_SIZE"))


def shorten_waits_for_policies(monkeypatch):
    monkeypatch.setattr("tierstore._store.owner.epochs._HANG_SECONDS", 0.06)
    monkeypatch.setattr("tierstore._store.owner.epochs._NEEDED_SECONDS", 0.1)


def shorten_waits_for_readers(monkeypatch):
    monkeypatch.setattr("tierstore._memory.memory._STOPPED_SECONDS", 0.02)
    monkeypatch.setattr("tierstore._store.owner.owner._LEAVING_SECONDS", 0.02)


def show_progress_at_once(monkeypatch):
    monkeypatch.setattr("tierstore._store.table._FIRST_SHOWN_SECONDS", 0)


# What no public call shows


def row_address(store, table, row):
    """Return where a row that is in memory is now."""
    import numpy as np

    tables, number = _segment(store).page_tables, _segment(store).index_of(table)
    record = tables.records[number]
    page, slot = divmod(row, 1 << int(record["page_shift"]))
    entry = int(tables.entries(number, np.array([page]))[0])
    return int(record["base"] + entry * record["page_bytes"] + slot * record["row_bytes"])


def page_table_address(store):
    return _segment(store).page_tables.region.address


def rows_of_keys(store, table, keys):
    """Return the row that each key has, or -1."""
    from tierstore._store import internal

    return internal.find_rows(store, table, keys).tolist()


def tables_in_order(store):
    """Return, for each table, whether lookups find its rows without the page table."""
    records = _segment(store).page_tables.records[["entries", "entry_bytes"]].tolist()
    return [any(ctypes.string_at(entries - size, size)) for entries, size in records]


def slab_bytes(store):
    return _memory(store)._frames.slab_bytes


def frames_in_use(store):
    return _memory(store)._frames.slabs["used"].sum()


def slabs_held_and_needed(store):
    """Return, for each tier in memory, the slabs that it has and those that its pages need."""
    memory, pages = _memory(store), _engine(store).resident_pages
    return [(arena.committed_slabs, memory.slabs_needed(arena, pages)) for arena in memory.arenas]


def watch_rows(store):
    """Return a function that says whether the store's rows are still mapped."""
    memory = _segment(store).rows.memory
    return lambda: memory._mapping is not None


def large_parts(store):
    """Return the objects that hold a store's rows and metadata."""
    return [_engine(store), _engine(store).policy, _segment(store), _segment(store).rows.memory]


def most_sampled_ids():
    """Return how many ids an epoch of heavy traffic shows the policy."""
    from tierstore._store.segment.sampler import SAMPLED_IDS

    return SAMPLED_IDS


def default_tiers():
    """Return the tiers that a store would take on this machine if it were given none."""
    from tierstore._store.tier import resolve_tiers

    return resolve_tiers(None)


def backing_of(tier):
    from tierstore._store.tier import open_backing

    return open_backing(tier)


def _call_before(monkeypatch, owner, name, function):
    method = getattr(owner, name)

    def both(*arguments):
        function()
        return method(*arguments)

    monkeypatch.setattr(owner, name, both)


def _segment(store):
    return store._reader.lookups.segment


def _memory(store):
    return store._owner_for("inspect").generation.memory


def _engine(store):
    return store._owner_for("inspect").generation.engine

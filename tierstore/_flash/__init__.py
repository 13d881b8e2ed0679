"""The last tier as files. `tier.FileTier` is all that a store uses of it.

A lookup that misses memory goes through these modules, in order:

- `staging` finds the distinct pieces that its rows are in;
- `pieces` takes those that were read lately from `recent`, and asks for the rest;
- `fetching` turns them into requests to the disk, sends those through one of the `queues`, and
  checks what comes back, by `checksums` or by the stamps of `files`.

A step that only some tiers need is called by its address, which `FileTier.start` puts in the
``TIER`` record. So a tier compiles only the code that it will run.
"""

"""Pooling next to the data: partition the rows, send each part its ids, merge what comes back.

Nothing here knows where a part runs. ``tierstore.ray`` puts parts in Ray actors, and ``_pim`` in
the banks of a memory that computes.
"""

"""Reads rows from a file past the page cache, many at a time."""

"""The index from 64-bit keys to rows."""

"""A flash tier beside torch on a mapped file, beside fio, and beside a store that is all DRAM."""

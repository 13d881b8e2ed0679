"""What all formats share once ids are read: tables, row numbers, order, and `Trace` itself."""

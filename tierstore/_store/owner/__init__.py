"""What one process runs to build and change a store."""

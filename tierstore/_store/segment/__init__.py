"""The memory and files that readers and the owner share."""

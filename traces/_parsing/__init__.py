"""What the readers of the formats are built from: files, text, cells, arrays and times."""

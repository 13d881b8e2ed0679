"""Results in words, tables and plots, for the terminal and for a page."""

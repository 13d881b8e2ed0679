"""Answers from traces: how policies compare, how skewed the tables are, and what to buy."""

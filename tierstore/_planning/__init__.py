"""Answers from traces: how policies compare, how skewed the tables are, and what to buy."""

from tierstore._planning.analysis import analyze
from tierstore._planning.entry import replay
from tierstore._planning.planner import plan

__all__ = ["analyze", "plan", "replay"]

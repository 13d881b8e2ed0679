"""Placement policies: which tier holds each page, and when it moves."""

from tierstore._engine.protocol import Epoch, Layout, Moves, Policy
from tierstore.policies._cxl_aware import CxlAware
from tierstore.policies._frequency import Frequency
from tierstore.policies._interleave import Interleave
from tierstore.policies._learned import Learned
from tierstore.policies._lru import Lru
from tierstore.policies._oracle import Oracle
from tierstore.policies._parts.registry import make_policy, policy_names
from tierstore.policies._static import Static

__all__ = [
    "CxlAware",
    "Epoch",
    "Frequency",
    "Interleave",
    "Layout",
    "Learned",
    "Lru",
    "Moves",
    "Oracle",
    "Policy",
    "Static",
    "make_policy",
    "policy_names",
]

"""The hardware model: profiles of memory tiers, and the throughput that they allow.

Every figure that comes out of it is modelled, not measured.
"""

from tierstore.hardware._files import (
    load_profile,
    preset_names,
    profile_from_mlc,
    read_mlc,
    save_profile,
)
from tierstore.hardware._model import Curve, Flash, Profile, Solution, best_split, solve

__all__ = [
    "Curve",
    "Flash",
    "Profile",
    "Solution",
    "best_split",
    "load_profile",
    "preset_names",
    "profile_from_mlc",
    "read_mlc",
    "save_profile",
    "solve",
]

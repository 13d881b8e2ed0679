"""What the memory of a setting costs."""

from collections.abc import Mapping, Sequence

from tierstore._base.checks import check_float
from tierstore._base.errors import InvalidValueError, UnknownNameError
from tierstore._planning.inputs import as_mapping
from tierstore._planning.scenario import Scenario
from tierstore.hardware import Curve, Flash

# Assumed, as shares of DRAM's price, for the tiers that the user gives no price for.
_SLOWER_MEMORY_SHARE, _FLASH_SHARE = 0.5, 0.02

_GB = 1e9
_HIGHEST_PRICE = 1e15


class Prices:
    """A price for 10^9 bytes of each tier of some machines, whose first tiers are the same.

    Attributes
    ----------
    given
        The user's prices, or None.
    assumed
        For each other tier, its price as a share of the first tier's.
    """

    def __init__(self, prices: Mapping[str, float] | None, machines: Sequence[Scenario]) -> None:
        tiers = {tier.name: tier for machine in machines for tier in machine.profile.tiers}
        first, *slower = tiers
        given = as_mapping("prices", prices)
        if strays := [tier for tier in given if tier not in tiers]:
            raise UnknownNameError(
                f"there is a price for {strays[0]!r}, and the tiers are {', '.join(tiers)}"
            )
        given = {
            tier: check_float(f"the price of {tier!r}", given[tier], 0, _HIGHEST_PRICE)
            for tier in tiers
            if tier in given
        }
        self.given = None if prices is None else given
        if prices is not None and not any(map(self.cover, machines)):
            missing = next(tier for tier in tiers if tier not in given)
            raise InvalidValueError(f"every tier needs a price, and {missing!r} has none")
        self.assumed = {tier: _assumed(tiers[tier]) for tier in slower if tier not in given}
        self._first = given.get(first, 1.0)
        self._per_gb = {first: self._first, **given}
        self._per_gb |= {tier: share * self._first for tier, share in self.assumed.items()}
        self.warnings = []
        if self._first < max(self._per_gb.values()):
            self.warnings.append(
                f"At these prices {first!r} is cheaper than a slower tier, so the cheapest "
                "setting may not be the one with the least DRAM."
            )

    def cover(self, machine: Scenario) -> bool:
        """Return whether the user priced every tier of `machine`."""
        return self.given is not None and self.given.keys() >= set(machine.tier_names)

    def cost(self, tier_bytes: Mapping[str, int]) -> float:
        """Return the price of so many bytes of each tier."""
        cost = sum(self._per_gb[tier] * size for tier, size in tier_bytes.items())
        # Rounded, so that where prices are equal, settings tie and the least DRAM wins.
        return float(f"{cost / _GB:.13g}")


def bytes_to_buy(scenario: Scenario, dram_bytes: int) -> dict[str, int]:
    """Return DRAM with its metadata, and the rest, filling the tiers in order."""
    first, *slower = scenario.profile.tiers
    sizes = {first.name: dram_bytes + scenario.metadata_bytes(dram_bytes)}
    rest_bytes = scenario.total_bytes - dram_bytes
    for tier, capacity in zip(slower, scenario.capacities_bytes[1:], strict=True):
        held_bytes = rest_bytes if capacity is None else min(rest_bytes, capacity)
        # A drive keeps its copy of the rows that are in memory.
        sizes[tier.name] = scenario.total_bytes if isinstance(tier, Flash) else held_bytes
        rest_bytes -= held_bytes
    sizes[first.name] += rest_bytes
    return sizes


def _assumed(tier: Curve) -> float:
    return _FLASH_SHARE if isinstance(tier, Flash) else _SLOWER_MEMORY_SHARE

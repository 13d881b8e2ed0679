"""Finds a model's keys in a checkpoint that was saved under other names."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping

from tierstore._base.errors import UnknownNameError
from tierstore.torch._checkpoints import Opener

# Checkpoints that were converted from TensorFlow, BERT's among them, are published with these.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Names:
    """A checkpoint's arrays, by the keys of a model.

    Either may be a part of the other, as a base model is of one with a head. If no table's key
    matches as it is, the keys are taken to differ by the prefix under which most of them match.
    """

    def __init__(self, arrays: Mapping[str, Opener], tables: list[str], others: list[str]) -> None:
        self._arrays = arrays
        self._saved = {_plain(key): key for key in arrays}
        self.unused = set(arrays)
        self._theirs = self._ours = ""
        if self._saved.keys().isdisjoint(map(_plain, tables)):
            wanted = set(map(_plain, tables + others))
            self._theirs, self._ours = _prefixes(set(self._saved), wanted)

    def take(self, keys: Iterable[str]) -> Opener | None:
        """Return the array under the first of a tensor's keys that the checkpoint has."""
        names = [name for key in keys if (name := self._find(key)) is not None]
        self.unused.difference_update(names)
        return self._arrays[names[0]] if names else None

    def unused_within(self, path: str) -> list[str]:
        """Return the keys that nothing has taken, of the model's module at `path`."""
        start = _plain(f"{path}." if path else "")
        return sorted(
            key
            for key in self.unused
            if (self._ours + _plain(key).removeprefix(self._theirs)).startswith(start)
        )

    def absent(self, key: str) -> UnknownNameError:
        """Return the error for a key that `take` did not find."""
        unused, plain = sorted(self.unused), _plain(key)
        if alike := [name for name in unused if plain in _tails(_plain(name)).values()]:
            return UnknownNameError(
                f"cannot tell which of the checkpoint's keys is the model's {key!r}: it has "
                f"{_some(alike)}. Pass a mapping from the model's keys to tensors"
            )
        nearest = difflib.get_close_matches(key, unused, n=5, cutoff=0)
        hint = f"; it has {_some(nearest)}" if nearest else ""
        return UnknownNameError(f"the checkpoint has no {key!r}{hint}")

    def _find(self, key: str) -> str | None:
        plain = _plain(key)
        if not (self._theirs or self._ours) and key in self._arrays:
            return key  # even if what looks like a wrapper's name is the model's own
        moved = self._theirs + plain.removeprefix(self._ours)
        found = self._saved.get(moved) if plain.startswith(self._ours) else None
        return found or self._saved.get(plain)


def _plain(key: str) -> str:
    """Return a key without what ``DistributedDataParallel`` and ``torch.compile`` add to it."""
    key = key.replace("_orig_mod.", "").removeprefix("module.")
    for old, new in _OLD_NAMES.items():
        if key.endswith(old):
            return key.removesuffix(old) + new
    return key


def _tails(key: str) -> dict[str, str]:
    """Return what is left of a key after each of its prefixes, the empty one included."""
    cuts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
    return {key[:cut]: key[cut:] for cut in cuts}


def _prefixes(saved: set[str], wanted: set[str]) -> tuple[str, str]:
    """Return the prefix that only the checkpoint's keys have, and the one of the model's."""
    matches = Counter(
        (prefix, "") for key in saved for prefix, tail in _tails(key).items() if tail in wanted
    )
    matches.update(
        ("", prefix)
        for key in wanted
        for prefix, tail in _tails(key).items()
        if prefix and tail in saved
    )
    most = max(matches.values(), default=0)
    best = [prefixes for prefixes, count in matches.items() if count == most]
    return best[0] if len(best) == 1 else ("", "")


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (", ..." if len(names) > 4 else "")

"""Small text files that people write or paste: profiles, declarations, a tool's output."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from tierstore._base.errors import FileFormatError, MissingFileError
from tierstore._base.sizes import MIB, format_size


def read_text(path: Path, max_bytes: int = MIB) -> str:
    """Return a file in UTF-8, or in the UTF-16 that PowerShell writes."""
    if path.is_dir():
        raise FileFormatError(f"{path} is a folder, not a file")
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise MissingFileError(f"there is no file {path}") from None
    if len(content) > max_bytes:
        raise FileFormatError(f"{path} is larger than the limit of {format_size(max_bytes)}")
    return content.decode(json.detect_encoding(content), errors="replace")


def read_toml(path: Path, max_bytes: int = MIB) -> dict[str, Any]:
    """Return the document in a TOML file."""
    text = read_text(path, max_bytes)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Quoted, the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = f", in {text.split(chr(10))[int(place[1]) - 1][:100]!r}" if place else ""
        raise FileFormatError(f"{path} is not valid TOML: {error}{line}") from error

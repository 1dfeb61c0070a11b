"""Finds a preset's data file from any usual spelling of its name."""

import difflib
import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def _preset_files() -> dict[str, dict[str, Any]]:
    paths = sorted((files("cost_models") / "presets").iterdir(), key=lambda path: path.name)
    return {
        path.name.removesuffix(".toml"): tomllib.loads(path.read_text(encoding="utf-8"))
        for path in paths
        if path.name.endswith(".toml")
    }


def _plain(spelling: str) -> str:
    return re.sub(r"nvidia|amd|instinct|[-_\s]", "", spelling.lower())


def preset_names() -> list[str]:
    return list(_preset_files())


def matching_presets(spelling: str) -> list[str]:
    """The presets that a spelling may mean. Case, separators and the maker's name do not count."""
    plain = _plain(spelling)
    return [name for name, data in _preset_files().items() if plain in map(_plain, [name, *data["aliases"]])]


def preset_name(spelling: str) -> str:
    """The one preset that a spelling means, or a ValueError that lists the choices."""
    matches = matching_presets(spelling)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"Device {spelling!r} is ambiguous. Use {' or '.join(matches)}.")
    shown = spelling[:80]
    nearest = difflib.get_close_matches(shown.lower(), preset_names(), n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(
        f"Unknown device {shown!r}.{hint} The presets are {', '.join(preset_names())}. "
        "Describe any other device inline, or measure it with `shardwright calibrate`."
    )


def preset_fields(spelling: str) -> dict[str, Any]:
    name = preset_name(spelling)
    return {"name": name, **_preset_files()[name]["device"]}

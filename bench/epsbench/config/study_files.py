"""Loads a `Study` from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from epsbench.config.study import Study
from epsbench.core.errors import InputError, make_unknown_name_error

_STUDY_DIRECTORY = Path(__file__).parents[1] / "studies"


def list_built_in_studies() -> dict[str, Path]:
    """Return the path of each built-in study by name."""
    return {path.stem: path for path in sorted(_STUDY_DIRECTORY.glob("*.toml"))}


def load_study(name: str) -> Study:
    """Load the built-in study or the file `name`. Paths in a user's study are relative to it."""
    path = list_built_in_studies().get(name, Path(name).expanduser())
    if not path.is_file():
        if path.suffix:
            raise InputError(f"no such file: {path}")
        raise make_unknown_name_error("study", name, list_built_in_studies())
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _flatten_dotted_keys(fields)
        if name in list_built_in_studies():
            return Study.parse(fields)
        return Study.parse(fields).map_paths(lambda stored_path: path.parent / stored_path.expanduser())
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from None


def flatten_dict(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of `nested` under dotted keys: `{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _flatten_dotted_keys(fields: dict[str, Any]) -> None:
    """Restore the dotted keys of `set` and of each `grid` in `fields`, which TOML parses as nested tables."""
    if isinstance(fields.get("set"), dict):
        fields["set"] = flatten_dict(fields["set"])
    if isinstance(fields.get("defenses"), list):
        for defense in fields["defenses"]:
            if isinstance(defense, dict) and isinstance(defense.get("grid"), dict):
                defense["grid"] = flatten_dict(defense["grid"])

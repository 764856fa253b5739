"""Distributes the values of `--set` to the recipe and the plugins."""

from collections.abc import Collection
from typing import Any

from epsbench.core.errors import InputError, make_unknown_name_error


class Overrides:
    """Holds `values` by their keys SCOPE.SETTING, and tracks which of them have been consumed.

    SCOPE is `recipe`, a plugin's name or label, or `defense` or `attack` for all plugins that have the setting. A key
    is consumed by one kind only, the first that asks for it. Defenses ask first, so a name that is both a defense and
    an attack selects the defense, and `attack.NAME` selects the attack.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._consumer_kinds: dict[str, str] = {}
        self._settings_by_scope: dict[str, set[str]] = {}

    def consume_settings(self, kind: str, names: list[str], settings: Collection[str]) -> dict[str, Any]:
        """Return the values of `settings` for the plugin of `kind` that has `names`. The most specific scope wins."""
        consumed = {}
        for scope in dict.fromkeys([kind, *names, *(f"{kind}.{name}" for name in names)]):
            self._settings_by_scope.setdefault(scope, set()).update(settings)
            for key, value in self._values.items():
                key_scope, _, setting = key.rpartition(".")
                setting = setting.replace("-", "_")
                if key_scope == scope and setting in settings and self._consumer_kinds.setdefault(key, kind) == kind:
                    consumed[setting] = value
        return consumed

    def require_all_consumed(self) -> None:
        """Raise InputError for the first key that no `consume_settings` call has matched."""
        key = next((key for key in self._values if key not in self._consumer_kinds), None)
        if key is None:
            return
        scope, _, setting = key.rpartition(".")
        if scope in self._settings_by_scope:
            raise make_unknown_name_error(f"{scope} setting", setting, self._settings_by_scope[scope])
        scopes = ", ".join(scope for scope in self._settings_by_scope if "." not in scope)
        raise InputError(f"{key} does not start with the name of anything in this run: {scopes}")

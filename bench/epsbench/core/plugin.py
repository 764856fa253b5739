"""The base class of defenses and attacks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from epsbench.core.errors import InputError
from epsbench.core.records import PluginInfo
from epsbench.core.settings import Settings
from epsbench.core.threats import DENSE_NORMS, Threat
from epsbench.core.user_code.locations import is_built_in


@dataclass(frozen=True)
class PluginSpec:
    """A plugin's registered name and its settings before validation. Unlike a plugin, any process can unpickle it."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)


class Plugin(Settings):
    """A named method. Its fields are its settings, which users change with `--set NAME.FIELD=VALUE`."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Increment it when results change. It is part of cache keys, and of the protocol in baselines and rankings."""
    comparable_versions: ClassVar[tuple[int, ...]] = ()
    """Earlier versions of an attack that estimate the same accuracy. `bench check` compares with their baselines."""
    norms: ClassVar[tuple[str, ...]] = DENSE_NORMS
    """The supported norms. A user's class inherits only L∞ and L2 from a built-in one, and must list any other."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not is_built_in(cls) and is_built_in(next(base for base in cls.__mro__ if "norms" in vars(base))):
            cls.norms = tuple(norm for norm in cls.norms if norm in DENSE_NORMS) or cls.norms

    def check_threat(self, threat: Threat) -> None:
        """Raise InputError if the method does not support `threat`."""
        if threat.norm not in self.norms:
            raise InputError(f"{self.name} supports only {' and '.join(self.norms)}, not norm={threat.norm}")

    def get_non_default_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def get_info(self) -> PluginInfo:
        return PluginInfo(name=self.name, version=self.version, settings=self.model_dump(mode="json"))


def format_label(name: str, settings: dict[str, Any]) -> str:
    """Return `name[key=value,...]`, or `name` if there are no `settings`."""

    def format_value(value: Any) -> str:
        if isinstance(value, list | tuple):
            return "+".join(map(format_value, value))
        return f"{value:g}" if isinstance(value, float) else str(value)

    details = ",".join(f"{key}={format_value(value)}" for key, value in settings.items())
    return f"{name}[{details}]" if details else name

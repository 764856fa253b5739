"""Decides which of a run's plugins run under each of its threats."""

from collections.abc import Sequence

from epsbench.config.plugin_resolution import ResolvedAttack, ResolvedDefense
from epsbench.core.errors import InputError
from epsbench.core.threats import Threat


def list_defense_threats(
    defense: ResolvedDefense, threats: Sequence[Threat], train_threat: Threat | None
) -> tuple[Threat, ...]:
    """Return the threats under which the model of `defense` is evaluated. Raise InputError if it cannot train."""
    supported = []
    for threat in threats:
        try:
            if defense.plugin.uses_threat:
                defense.plugin.check_threat(train_threat or threat)
            supported.append(threat)
        except InputError as error:
            if not defense.is_implied:
                advice = "" if train_threat else "; to evaluate under it, train under another with --train-threat"
                raise InputError(f"{error}{advice}") from None
    return tuple(supported)


def list_attack_threats(attacks: Sequence[ResolvedAttack], threats: Sequence[Threat]) -> list[tuple[Threat, ...]]:
    """Return the threats under which each of `attacks` runs: those whose norm it supports.

    Raise InputError if a named attack supports no threat, or if that leaves a threat without any attack.
    """
    all_threats = []
    for attack in attacks:
        plugin = attack.plugin
        supported = tuple(threat for threat in threats if threat.norm in plugin.norms)
        if not (supported or attack.is_implied):
            supported = tuple(threats)  # `check_threat` raises for them, unless a plugin has replaced it.
        for threat in supported:
            plugin.check_threat(threat)
        all_threats.append(supported[:1] if plugin.role_traits.is_corruption else supported)
    plugins = [attack.plugin for attack in attacks if attack.plugin.role_traits.perturbs_images]
    for threat in threats:
        if plugins and not any(threat.norm in plugin.norms for plugin in plugins):
            plugins[0].check_threat(threat)
    return all_threats

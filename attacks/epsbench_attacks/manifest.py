"""What the harness needs to know about the built-in attacks. This module must not import torch."""

from epsbench.core.manifests import AttackManifest
from epsbench.core.plugin import PluginSpec

MANIFEST = AttackManifest(
    default_attack="race",
    all_attacks=(
        "fgsm",
        "pgd-20",
        "pgd-200",
        "cw",
        "ssds-p",
        "race",
        "autoattack",
        "sparse-rs",
        "transfer",
        "eps-sweep",
    ),
    added_default_attacks=("sparse-rs",),
    name_parameters={"pgd": "steps"},
    selection_attack=PluginSpec("race", {"targets": 3, "finals": 0, "tripwire": False}),
    single_step_attacks=frozenset({"fgsm"}),
    worst_case_attacks=frozenset({"autoattack", "autoattack-plus", "race", "eps-sweep"}),
    compared_attacks=(("race", "autoattack"),),
    robustbench_attack="autoattack",
    sample_attacks=("race", "fgsm"),
)

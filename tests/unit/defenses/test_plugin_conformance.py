"""Built-in plugins pass the conformance suite, and faulty plugins fail it."""

import pytest

from epsbench import Defense, Objective
from epsbench.core.registry import Plugins
from epsbench.testing import check_attack, check_defense
from epsbench_defenses.armor import Armor
from epsbench_defenses.baselines import Natural

PLUGINS = Plugins()


@pytest.mark.parametrize("name", PLUGINS.defenses.list_names())
def test_builtin_defense_passes_conformance_suite(name):
    cls = PLUGINS.defenses[name]
    check_defense(cls, **({"steps": 2} if "steps" in cls.model_fields else {}))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ssds-p", {"awp": 0.01, "weight_averaging": 0.9, "label_smoothing": 0.1}),
        ("ssds-alt", {"rule": "gradient", "noise": 1, "reset_every": 2}),
        ("udr-mart", {"steps": 2, "batchnorm": "train", "period": 2}),
        ("armor-udr-pgd", {"steps": 2, "duals": "exact", "divergence": "kl", "clean_share": 0.3}),
        ("armor-udr-pgd", {"steps": 2, "cost": "power", "divergence": "renyi", "dual_rate": 0.01}),
        ("armor-trades", {"steps": 2, "duals": "exact", "awp": 0.01}),
    ],
    ids=str,
)
def test_defense_with_non_default_settings_passes_conformance_suite(name, settings):
    check_defense(PLUGINS.defenses[name], **settings)


@pytest.mark.parametrize(
    "name", [name for name in PLUGINS.attacks.list_names() if name not in ("replay", "certify", "corruptions")]
)
def test_builtin_attack_passes_conformance_suite(name):
    cls = PLUGINS.attacks[name]
    check_attack(cls, **{key: 3 for key in ("iterations", "queries", "steps") if key in cls.model_fields})


def test_armor_mixin_on_natural_training_passes_conformance_suite():
    class ArmorNatural(Armor, Natural):
        name = "armor-natural"

    check_defense(ArmorNatural, duals="exact")


def test_check_defense_rejects_unsaved_state_and_inputs_outside_ball():
    class UnsavedStateObjective(Objective):
        call_count = 0

        def losses(self, net, batch, inputs):
            self.call_count += 1
            return super().losses(net, batch, inputs) / self.call_count

    class OutOfBallObjective(Objective):
        def perturb(self, net, batch):
            return 1 - batch.images

    for objective_class, expected_message in (
        (UnsavedStateObjective, "resumed run"),
        (OutOfBallObjective, "outside L∞"),
    ):

        class FaultyDefense(Defense):
            name = "faulty"

            def objective(self, setup, make_objective=objective_class):
                return make_objective(setup)

        with pytest.raises(AssertionError, match=expected_message):
            check_defense(FaultyDefense)

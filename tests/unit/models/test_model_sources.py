"""Models from a study, a factory or a source file are paired with the correct weights and helper modules."""

import pytest
import torch
from model_support import CLEAN_ARGS, NETWORK_SOURCE, NETWORK_WEIGHTS, STORED_WEIGHTS, list_robust_indices

from epsbench import InputError
from support import DIGITS_WEIGHTS, add_prefix, get_usage_error, run_json, run_quietly, write_file

NORMALIZED_NETWORK_SOURCE = """
    from epsbench.models.architectures import Normalized, small_cnn
    def build():
        return Normalized(small_cnn((1, 8, 8), 10), [0.0], [1.0])
"""


@pytest.fixture
def expected_indices():
    return list_robust_indices(weights=DIGITS_WEIGHTS)


@pytest.fixture
def state():
    namespace = {}
    exec(write_file("net.py", NETWORK_SOURCE).read_text(), namespace)
    torch.manual_seed(1)
    return namespace["build"]().state_dict()


STUDY_TOML = """
    [[models]]
    name = "bare"
    arch = "small-cnn"
    weights = "other.pt"
    mean = 0.305
    std = 0.376
"""


@pytest.mark.parametrize("weights", ["bare=bare.pt", "bare.pt", "renamed=bare.pt"])
def test_weights_option_keeps_other_settings_of_study_model(weights, expected_indices):
    torch.save(NETWORK_WEIGHTS, "bare.pt")
    assert list_robust_indices(study=write_file("study.toml", STUDY_TOML), weights=weights) == expected_indices


def test_weights_option_requires_model_name_when_study_has_several(expected_indices):
    torch.save(NETWORK_WEIGHTS, "bare.pt")
    study = write_file(
        "study.toml", f"{STUDY_TOML}\n    [[models]]\n    name = 'own'\n    weights = '{DIGITS_WEIGHTS}'"
    )
    assert list_robust_indices(study=study, weights="bare=bare.pt") == 2 * expected_indices
    assert "'Bare', but the models are called 'bare', 'own'" in get_usage_error(
        "run", "--study", study, "--weights", "Bare=bare.pt"
    )


@pytest.mark.parametrize(
    ("models", "weights"),
    [(["A=", "B="], ["b=", "a="]), (["a=", "b="], ["a=", "c="]), (["a=", ""], ["", "x="]), (["a="], ["b="])],
)
def test_weights_with_unmatched_names_are_rejected(models, weights):
    write_file("net.py", NORMALIZED_NETWORK_SOURCE)
    with pytest.raises(InputError, match="but the models are called"):
        run_quietly(
            model=[f"{name}net.py:build" for name in models], weights=[f"{name}{DIGITS_WEIGHTS}" for name in weights]
        )


@pytest.mark.parametrize("expression", ["MODEL", "Normalized(MODEL.network, [0.0], [1.0])"])
def test_factory_with_shared_instance_gives_independent_models(expression):
    write_file(
        "shared_net.py", f"{NORMALIZED_NETWORK_SOURCE}\n    MODEL = build()\n    def get_model(): return {expression}"
    )
    torch.save(STORED_WEIGHTS | add_prefix("network.", {"13.bias": torch.arange(10.0)}), "other.pt")
    options = {"weights": [f"first={DIGITS_WEIGHTS}", "second=other.pt"], "eps": "0.1,0.2"}
    first, second, *rest = list_robust_indices(arch="small-cnn", **options)
    assert first != second
    assert list_robust_indices(model="shared_net:get_model", **options) == [first, second, *rest]


HELPER_IMPORTS = {
    "module": ("layers.py", "from layers import activate", ""),
    "in forward": ("layers.py", "", "from layers import activate"),
    "package": ("parts/layers.py", "from parts.layers import activate", ""),
    "added to the path": (
        "lib/layers.py",
        "sys.path.append(str(Path(__file__).parent / 'lib')); from layers import activate",
        "",
    ),
}


@pytest.mark.parametrize("form", HELPER_IMPORTS)
def test_model_files_import_their_own_helper_modules(form, expected_indices):
    helper, eager_import, lazy_import = HELPER_IMPORTS[form]
    source = f"""
        import sys
        from pathlib import Path
        from torch import nn
        from epsbench.models.architectures import Normalized, small_cnn
        {eager_import}
        class Activation(nn.Module):
            def forward(self, inputs):
                {lazy_import}
                return activate(inputs)
        def build():
            return Normalized(small_cnn((1, 8, 8), 10, Activation), [0.0], [1.0])
    """
    for directory, slope in (("leaky", 0.05), ("plain", 0)):
        write_file(f"{directory}/{helper}", f"def activate(inputs): return inputs.maximum({slope} * inputs)")
        write_file(f"{directory}/net.py", source)
    models, weights = ["a=leaky/net.py:build", "b=plain/net.py:build"], [f"{name}={DIGITS_WEIGHTS}" for name in "ab"]
    leaky, plain = list_robust_indices(model=models, weights=weights)
    assert leaky != plain == expected_indices[0]


def test_named_models_run_together_with_trained_defense(state):
    torch.save(state, "a.pt")
    write_file("package/__init__.py", "")
    write_file("package/nets.py", NETWORK_SOURCE)
    models = ["--model", "one=net.py:build", "--model", "two=package.nets:build", "--weights", "two=a.pt"]
    output = run_json(*models, "--defense", "natural", "--epochs", 1, *CLEAN_ARGS)
    assert [cell["model"] for cell in output["cells"]] == ["natural", "one", "two"]

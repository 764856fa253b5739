"""A change to the user's model or plugin, or to anything that it reads, invalidates its cached results."""

import importlib
import json
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import epsbench
from support import CHECKPOINT_ARGS, DIGITS_WEIGHTS, run_json, run_quietly, start_process, wait_for_exit, write_file

MODEL = """
    import json, os
    from epsbench.models.architectures import Normalized, small_cnn
    {module}
    class Network(Normalized):
        def forward(self, images):
            {forward}
    def build():
        model = Network(small_cnn((1, 8, 8), 10), [0.0], [1.0])
        {build}
        return model
"""


MODEL_FORMS = {
    "dictionary attribute": ("", "model.config = json.load(open('gain.json'))", "self.config['gain']"),
    "global read at import": ("CONFIG = json.load(open('gain.json'))", "", "CONFIG['gain']"),
    "file read in forward": ("", "", "json.load(open('gain.json'))['gain']"),
    "environment variable": ("", "", "float(os.environ['GAIN'])"),
    "environment variable at import": ("GAIN = float(os.getenv('GAIN'))", "", "GAIN"),
    "helper module": ("import gain_module", "", "gain_module.GAIN"),
    "helper that reads a file": ("import gain_reader", "", "gain_reader.GAIN"),
    "lazy import": ("", "", "__import__('gain_module').GAIN"),
    # The first test images and the random probes all have a mean above 0.27, so no probe sees this one.
    "rare branch": (
        "CONFIG = json.load(open('gain.json'))",
        "",
        "(1 + (CONFIG['gain'] - 1) * (images.mean((1, 2, 3), True) < 0.27))",
    ),
}


@pytest.fixture
def set_gain(monkeypatch):
    """Return a function that writes a number to each source from which the test's models and plugins may read it."""
    write_file("gain_reader.py", "import json\nGAIN = json.load(open('gain.json'))['gain']")

    def write_gain(gain):
        write_file("gain.json", json.dumps({"gain": gain}))
        write_file("gain_module.py", f"GAIN = {gain}")
        np.save("gain.npy", gain)
        monkeypatch.setenv("GAIN", str(gain))

    return write_gain


@pytest.mark.parametrize("form", MODEL_FORMS)
def test_changed_model_is_evaluated_again(form, set_gain, robust_model, digits):
    module, build, gain = MODEL_FORMS[form]
    write_file("net.py", MODEL.format(module=module, build=build, forward=f"return super().forward(images * {gain})"))
    options = {"model": "net.py:build", "weights": DIGITS_WEIGHTS, "attack": "clean"}
    for value in (1.0, 0.0):
        set_gain(value)
        is_scaled = digits.images.mean((1, 2, 3), True) < (0.27 if form == "rare branch" else 2)
        predictions = robust_model(digits.images.where(~is_scaled, digits.images * value)).argmax(dim=1)
        assert run_quietly(**options).cells[0]["survivors"] == (predictions == digits.labels).nonzero()[:, 0].tolist()
    assert all(step.done for step in epsbench.plan(**options))


def test_unchanged_file_is_executed_once():
    module = "print('executed', file=open('imports.log', 'a'))"
    write_file("net.py", MODEL.format(module=module, build="", forward="return super().forward(images)"))
    for n in (5, 6):
        run_quietly(model="net.py:build", weights=DIGITS_WEIGHTS, attack="clean", n=n)
    assert Path("imports.log").read_text() == "executed\n"


def test_imported_module_is_keyed_by_its_loaded_code(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    options = {"model": "reloaded_net:build", "weights": DIGITS_WEIGHTS, "attack": "clean"}
    accuracies = []
    for expression in ("images", "0 * images"):
        write_file(
            "reloaded_net.py", MODEL.format(module="", build="", forward=f"return super().forward({expression})")
        )
        accuracies.append(run_quietly(**options).accuracy("clean"))
    importlib.reload(sys.modules["reloaded_net"])
    assert accuracies[0] == accuracies[1] > 0.9, "Python runs the old code until the reload"
    assert run_quietly(**options).accuracy("clean") < 0.2


ATTACK = """
    import json, os
    from pathlib import Path
    from epsbench import Attack
    {module}
    class Fade(Attack):
        name = "fade"
        trusts_gradients = False
        {setting}
        def propose(self, model, batch, threat):
            {statement}
            return threat.project(batch.images * {gain}, batch.images)
"""


ATTACK_FORMS = {
    "lazy import": ("", "", "from gain_module import GAIN", "GAIN"),
    "computed import": ("import importlib", "", "", "importlib.import_module('gain_' + 'module'.lower()).GAIN"),
    "global read at import": ("GAIN = json.load(open('gain.json'))['gain']", "", "", "GAIN"),
    "environment variable": ("", "", "", "float(os.getenv('GAIN'))"),
    "table read at import": (
        "import pandas; TABLE = pandas.read_json('gain.json', typ='series')",
        "",
        "",
        "TABLE.gain",
    ),
    "file read by epsbench's reader": (
        "from epsbench.core.arrays import read_arrays",
        "",
        "",
        "float(read_arrays(Path('gain.npy'))['x_test'])",
    ),
    "path setting": ("", "table: Path = Path('gain.json')", "", "json.loads(self.table.read_text())['gain']"),
    "file named in the code": ("", "", "", "json.load(open('gain.json'))['gain']"),
}


@pytest.mark.parametrize("form", ATTACK_FORMS)
def test_changed_attack_runs_again(form, set_gain):
    module, setting, statement, gain = ATTACK_FORMS[form]
    write_file("fade.py", ATTACK.format(module=module, setting=setting, statement=statement, gain=gain))
    arguments = [*CHECKPOINT_ARGS, "--plugin", "fade.py", "--attack", "fade", "--eps", 0.99, "--n", 40]
    set_gain(1.0)
    assert run_json(*arguments)["cells"][1]["accuracy"] > 0.9
    assert run_json(*arguments, "--dry-run")["remaining"] == 0
    set_gain(0.0)
    assert run_json(*arguments, "--dry-run")["remaining"] == 1
    assert run_json(*arguments)["cells"][1]["accuracy"] < 0.3


def test_attack_runs_again_when_an_optional_file_appears():
    statement = "gain = 1.0\n            with suppress(OSError): gain = float(open('gain.txt').read())"
    module = "from contextlib import suppress"
    write_file("fade.py", ATTACK.format(module=module, setting="", statement=statement, gain="gain"))
    arguments = [*CHECKPOINT_ARGS, "--plugin", "fade.py", "--attack", "fade", "--eps", 0.99, "--n", 40]
    assert run_json(*arguments)["cells"][1]["accuracy"] > 0.9
    assert run_json(*arguments, "--dry-run")["remaining"] == 0
    write_file("gain.txt", "0")
    assert run_json(*arguments)["cells"][1]["accuracy"] < 0.3


def test_plugin_keys_are_the_same_in_another_process(set_gain):
    module, setting, statement, gain = ATTACK_FORMS["lazy import"]
    module = "import logging, torch\nLOG, NAMES, TABLE = logging.getLogger(), {'a', 'b', 'c'}, torch.arange(3)"
    statement += "; LOG.debug('%s %s', NAMES, TABLE); print('called', file=open('calls.log', 'a'))"
    write_file(
        "fade.py", ATTACK.format(module=module.replace("\n", "\n    "), setting=setting, statement=statement, gain=gain)
    )
    write_file("net.py", MODEL.format(module="", build="", forward="return super().forward(images)"))
    set_gain(0.5)
    arguments = ["--model", "net.py:build", "--weights", DIGITS_WEIGHTS, "--plugin", "fade.py", "--attack", "fade"]
    run_json(*arguments)
    assert wait_for_exit(start_process("run", "--json", *arguments, "--dry-run"))["remaining"] == 0


DEFENSE = """
    import numpy as np, torch
    from epsbench import Defense, Objective
    class Relabelled(Objective):
        def losses(self, net, batch, inputs):
            return self.cross_entropy(net(inputs), self.classes[batch.labels])
    class Relabel(Defense):
        name = "relabel"
        {setting}
        def objective(self, setup):
            objective = Relabelled(setup)
            objective.classes = torch.from_numpy(np.load({path}))
            return objective
"""


@pytest.mark.parametrize(
    ("setting", "path"),
    [
        ("table: str = 'data/classes.npy'", "self.table"),
        ("tables: list[str] = ['data/classes.npy']", "self.tables[0]"),
        ("data_dir: str = 'data'", "self.data_dir + '/classes.npy'"),
        ("", "'data/classes.npy'"),
    ],
)
def test_defense_trains_again_when_its_data_file_changes(setting, path):
    write_file("relabel.py", DEFENSE.format(setting=setting, path=path))
    Path("data").mkdir()
    options = {"plugin": "relabel.py", "defense": "relabel", "epochs": 2, "attack": "clean"}
    np.save("data/classes.npy", np.arange(10))
    assert run_quietly(**options).accuracy("clean") > 0.9
    assert all(step.done for step in epsbench.plan(**options))
    np.save("data/classes.npy", np.roll(np.arange(10), 1))
    assert run_quietly(**options).accuracy("clean") < 0.1


def test_notebook_plugin_follows_its_other_cells():
    notebook = {"__name__": "__main__"}
    exec(
        textwrap.dedent(ATTACK.format(module="", setting="", statement="", gain="TRANSFORM(torch.ones(1, 1, 1))")),
        notebook,
    )
    for mean, is_robust in ((0, True), (1, False)):
        exec(
            f"import torch; from torchvision.transforms import *; TRANSFORM = Compose([Normalize({mean}, 1)])", notebook
        )
        assert (
            run_quietly(weights=DIGITS_WEIGHTS, attack=notebook["Fade"], eps=0.99, n=40).accuracy() > 0.5
        ) == is_robust


def test_in_memory_plugin_follows_the_variables_that_it_reads():
    gain, calls = torch.ones(()), []

    class Fade(epsbench.Attack):
        name = "fade"
        trusts_gradients = False

        def propose(self, model, batch, threat):
            calls.append(len(batch))
            return threat.project(batch.images * gain, batch.images)

    options = {"weights": DIGITS_WEIGHTS, "attack": Fade, "eps": 0.99, "n": 40}
    assert run_quietly(**options).accuracy() == run_quietly(**options).accuracy() > 0.9
    assert len(calls) == 1, "what the plugin itself changes does not count"
    gain.zero_()
    assert run_quietly(**options).accuracy() < 0.3

"""`bench export` writes RobustBench's `model_info` only for results that follow its protocol."""

import json
from pathlib import Path

import pytest

from epsbench.core.records import Cost, DataInfo, Outcome, PluginInfo, get_file_name
from epsbench.core.threats import Threat
from epsbench.models.loading.robustbench_zoo import ZooEntry, read_published_figures
from support import DIGITS_WEIGHTS, get_usage_error, invoke_cli, run_quietly, write_file


@pytest.fixture
def save_records():
    (template,) = run_quietly(weights=DIGITS_WEIGHTS, attack="clean", out="template").records

    def save_records(counts, n=10_000, eps="8/255", doubts=(), **fields):
        threat, data = Threat(eps=eps), DataInfo(name="cifar10", sha256="0", n=n, classes=10)
        for label, count in counts.items():
            outcome = Outcome(withstood=[1] * count + [0] * (n - count), doubts=list(doubts), cost=Cost())
            record = template.model_copy(
                update={"data": data, "threat": threat, "radii": [threat.eps], "outcome": outcome, "label": label}
                | {"role": "clean" if label == "clean" else "white-box", **fields}
                | {"attack": PluginInfo(name=label, version=1, settings={})}
            )
            record.save(Path("runs/records", get_file_name(record)))

    return save_records


def test_export_has_every_required_key_with_percentages_as_strings(save_records):
    save_records({"clean": 8512, "autoattack": 5100, "race": 5095})
    assert "--additional-data" in get_usage_error("export")
    output = invoke_cli("export", "--no-additional-data", "--name", "Title", "--architecture", "ResNet-18").stdout
    assert json.loads(output) == {
        **{"name": "Title", "authors": "", "link": "", "venue": "Unpublished", "architecture": "ResNet-18"},
        **{"dataset": "cifar10", "eps": "8/255", "additional_data": False, "number_forward_passes": 1},
        **{"clean_acc": "85.12", "reported": "51.00", "autoattack_acc": "51.00", "external": "50.95"},
    }


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        ("race", {}, "needs autoattack"),
        ("autoattack[iterations=10]", {}, "default settings"),
        ("autoattack", {"n": 1000}, "all 10,000 test images"),
        ("autoattack", {"eps": "0.031"}, "not L∞ 0.031"),
        ("autoattack", {"doubts": ["gradients vanish"]}, "unreliable"),
    ],
)
def test_departure_from_the_protocol_is_named(attack, options, message, save_records):
    save_records({"clean": 900, attack: 500}, **options)
    assert message in get_usage_error("export", "--no-additional-data")


def test_published_figures_reach_the_report(save_records):
    write_file("robustbench/model_info/cifar10/Linf/A2020B.json", '{"clean_acc": "83.34", "autoattack_acc": "43.21"}')
    published = read_published_figures(ZooEntry("cifar10", "Linf", "A2020B"), Path("robustbench"))
    save_records({"clean": 8300, "race": 4300}, published=published)
    invoke_cli("report")
    assert "| 83.34 | 43.0 (42.0–44.0) | 43.21 |" in Path("runs/report.md").read_text(encoding="utf-8")

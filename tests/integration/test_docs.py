"""The examples in docs/ run as they stand."""

import json
import re
import runpy
import shlex

import pytest

from epsbench import testing
from epsbench.cli import main
from support import ROOT, SMALL_RUN_ARGS, run_json

EXAMPLES = ROOT / "docs" / "examples"


def test_plugin_example_conforms_and_runs(capsys):
    plugin = EXAMPLES / "noise_plugin.py"
    testing.main([str(plugin)])
    assert capsys.readouterr().out.split()[::2] == ["noise", "armor-noise", "margin-step"]
    output = run_json("--plugin", plugin, "--defense", "noise,armor-noise", "--attack", "margin-step", *SMALL_RUN_ARGS)
    for clean, attacked in zip(output["cells"][::2], output["cells"][1::2], strict=True):
        assert attacked["accuracy"] < clean["accuracy"]


def test_trades_subclass_trains_the_example_network():
    arguments = "--plugin", EXAMPLES / "trades_plugin.py", "--arch", f"{EXAMPLES / 'network.py'}:build"
    output = run_json(*arguments, "--defense", "feature-trades", "--set", "defense.steps=1", *SMALL_RUN_ARGS)
    assert output["cells"][0]["accuracy"] > 0.5


def test_notebook_runs_and_its_examples_reproduce_the_table():
    variables = {}
    for cell in json.loads((EXAMPLES / "evaluate.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
    accuracy = variables["results"].accuracy("race")
    assert 0.1 < accuracy == variables["reproduced_accuracy"] < 0.9
    assert f">{100 * accuracy:.1f} (" in variables["results"]._repr_html_()


def test_saddle_point_example_prints_the_documented_output(capsys):
    runpy.run_path(str(EXAMPLES / "robust_location.py"))
    assert capsys.readouterr().out.strip() in (ROOT / "docs" / "methods.md").read_text(encoding="utf-8")


def test_study_example_plans_the_expected_jobs():
    assert run_json("--study", EXAMPLES / "study.toml", "--dry-run")["remaining"] == 9 * 4


@pytest.mark.parametrize(("page", "example"), [("plugins.md", "noise_plugin.py"), ("studies.md", "study.toml")])
def test_pages_quote_their_examples_exactly(page, example):
    block = re.search(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)[1]
    assert block in (EXAMPLES / example).read_text(encoding="utf-8")


def test_actions_example_uses_no_action_of_node_20():
    first_supported = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6}
    text = (ROOT / "docs" / "ci-and-leaderboard.md").read_text(encoding="utf-8")
    versions = {name: int(version) for name, version in re.findall(r"uses: actions/([\w-]+)@v(\d+)", text)}
    assert versions.keys() == first_supported.keys()
    assert all(versions[name] >= version for name, version in first_supported.items())


def test_links_resolve_to_existing_files_and_headings():
    if not (ROOT / "reports").exists():
        pytest.skip("reports/ is not part of this copy")
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for file_name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (file_name or page.name)
            assert target.exists(), f"{page.name} links to {file_name}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to {file_name}#{anchor}"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_documented_bench_command_parses():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    lines = [line for page in pages for line in re.findall(r"^bench (.*)", page.read_text(encoding="utf-8"), re.M)]
    assert len(lines) > 20
    for line in lines:
        name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        main.commands[name].make_context(name, arguments)

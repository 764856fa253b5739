"""Tests that no command overwrites or deletes a user's file, and that published files contain no directory."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import (
    CHECKPOINT_ARGS,
    DIGITS_WEIGHTS,
    get_usage_error,
    invoke_cli,
    run_json,
    run_quietly,
    write_file,
)

RUN_ARGS = [*CHECKPOINT_ARGS, "--n", 10, "--eps", 0.3, "--attack", "fgsm"]
USER_TEXT = "# Leaderboard\n\nMy own results.\n\n## Provenance\n\n- Measured on Monday.\n"


@pytest.mark.parametrize(
    "name", ["report.md", "leaderboard.md", "leaderboard.csv", "leaderboard.tex", "leaderboard.html"]
)
def test_publish_writes_nothing_if_report_path_is_user_file(name):
    run_json(*RUN_ARGS)
    path = write_file(f"reports/{name}", USER_TEXT)
    message = get_usage_error("publish")
    assert f"did not write {path}" in message
    assert "--reports" in message
    assert list(Path("reports").iterdir()) == [path]
    assert path.read_text() == USER_TEXT
    assert not Path("results").exists()


def test_publish_keeps_user_files_and_removes_orphaned_reports():
    run_json(*RUN_ARGS)
    names = [
        "reports/figures/loss-1736331009.png",
        "reports/notes/report.md",
        "results/metrics.json",
        "results/a/b.json",
    ]
    paths = [write_file(name, '{"loss": 1}') for name in names]
    invoke_cli("publish")
    shutil.copytree("reports", "reports/backup", ignore=shutil.ignore_patterns("backup"))
    generated = set(Path("reports/figures").iterdir()) - set(paths)
    assert generated
    for record in Path("results").rglob("given-*.json"):
        record.unlink()
    stale = invoke_cli("report", "--verify", status=1).stdout
    assert all(name in stale for name in ("leaderboard.md", "leaderboard.html", "report.md"))
    invoke_cli("report", "--results", "results")
    invoke_cli("report", "--verify")
    assert not any(path.exists() for path in [*generated, Path("reports/leaderboard.md"), Path("reports/report.md")])
    assert all(path.read_text() == '{"loss": 1}' for path in paths)
    assert Path("reports/backup/report.md").exists()


def test_verify_lists_report_of_deleted_collection():
    run_json(*RUN_ARGS)
    invoke_cli("publish", "--collection", "study")
    shutil.rmtree("results/study")
    assert "study/report.md" in invoke_cli("report", "--verify", status=1).stdout


def test_run_and_report_do_not_overwrite_user_report():
    run_json(*RUN_ARGS)
    for directory in (".", "runs"):
        path = write_file(f"{directory}/report.md", USER_TEXT)
        assert "--out" in get_usage_error("run", *RUN_ARGS, "--out", directory)
        assert path.read_text() == USER_TEXT
    assert "did not write" in get_usage_error("report")
    assert not Path("locks").exists()


@pytest.mark.parametrize("option", ["--summary", "--junit"])
def test_check_keeps_user_files_and_replaces_generated_summaries(option):
    arguments = ["check", *RUN_ARGS, "--at-least", "clean=1%", option]
    pytest_report = (
        '<testsuites>\n  <testsuite name="a" tests="1" failures="0">\n    <testcase classname="a" name="b" />'
    )
    assert option in get_usage_error(*arguments, write_file("mine.txt", pytest_report))
    assert Path("mine.txt").read_text() == pytest_report
    empty = write_file("step-summary", "")
    for _ in range(2):
        invoke_cli(*arguments, empty)
    assert ElementTree.parse(empty if option == "--junit" else "runs/check.xml").find("testsuite").get("errors") == "0"


def test_check_does_not_overwrite_json_file_that_is_not_baseline():
    path = write_file("package.json", '{"name": "mine"}')
    assert "not an epsbench file" in get_usage_error("check", path, "--update", *RUN_ARGS)
    assert "different files" in get_usage_error("check", "b.json", "--update", *RUN_ARGS, "--summary", "b.json")
    assert path.read_text() == '{"name": "mine"}'


@pytest.mark.parametrize("is_workspace", [False, True])
def test_drop_checkpoints_keeps_user_checkpoints(is_workspace):
    checkpoint = write_file("trainings/experiment/checkpoint.pt", "mine")
    if is_workspace:
        run_json(*RUN_ARGS, "--out", ".")
    invoke_cli("workspace", "--out", ".", "--drop-checkpoints", status=0 if is_workspace else 2)
    assert checkpoint.read_text() == "mine"
    assert Path("locks").exists() == is_workspace


def test_published_files_contain_no_directory():
    home = Path("home/secret account").resolve()
    plugin = """
        from pathlib import Path
        from epsbench_attacks.gradient import Fgsm
        from epsbench_defenses.baselines import Natural
        class Table(Fgsm):
            name = "table"
            table: Path
        class Listed(Natural):
            name = "listed"
            files: list[str]
    """
    table = write_file(home / "table.txt", "1")
    shutil.copy(DIGITS_WEIGHTS, home / "model.safetensors")
    study = f'defenses = [{{ name = "listed", grid = {{ files = [["{table}", "{table}"]] }} }}]'
    run_quietly(
        study=write_file(home / "study.toml", study),
        plugin=write_file(home / "plugin.py", plugin),
        weights=f"mine={home / 'model.safetensors'}",
        attack="table",
        set={"table.table": str(table)},
        epochs=1,
        n=10,
    )
    assert "secret" in Path("runs/report.md").read_text(encoding="utf-8"), "the workspace's command can be rerun"
    invoke_cli("publish")
    invoke_cli("report", "--verify")
    assert "0 records" in invoke_cli("publish").stdout
    for path in [*Path("results").rglob("*.json"), *Path("reports").rglob("*.*")]:
        assert b"secret" not in path.read_bytes() + str(path).encode()
    assert "--weights mine=model.safetensors" in Path("reports/report.md").read_text(encoding="utf-8")

"""Tests `bench publish` and `bench report`: validation, determinism and the layout of the results directory."""

import json
import shutil
from pathlib import Path

import pytest

from epsbench.core.files import slugify
from epsbench.core.records import get_file_name, load_record
from support import CHECKPOINT_ARGS, ROOT, SMALL_RUN_ARGS, get_usage_error, invoke_cli, run_json, write_file
from synthetic_records import make_evaluation, make_model_info, make_model_records, save_records

RECORDS = [*make_model_records("Model A", 100), *make_model_records("b", 80)]
UPDATED_RECORD = make_evaluation("b", "race", 70)
COLLECTIONS = pytest.mark.parametrize(
    ("arguments", "flat_directory", "nested_directory"),
    [([], "results", "results/_leaderboard"), (["--collection", "study"], "results/study", "results/study")],
)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def list_result_files():
    return {path for path in Path("results").rglob("*") if path.is_file()}


def run_publish(records, *arguments):
    save_records(records, "runs/records")
    return invoke_cli("publish", *arguments).stdout


def test_publish_is_deterministic_and_verify_detects_deleted_record():
    run_json("--defense", "natural,fgsm", *CHECKPOINT_ARGS, *SMALL_RUN_ARGS)
    assert "8 records" in invoke_cli("publish").stdout
    assert "0 records" in invoke_cli("publish").stdout
    invoke_cli("report", "--results", "results", "--reports", "rebuilt")
    assert {path.suffix for path in read_files("reports")} == {".md", ".csv", ".tex", ".html", ".png", ".pdf"}
    assert read_files("reports") == read_files("rebuilt")
    invoke_cli("report", "--verify")
    next(Path("results/_leaderboard/fgsm").glob("fgsm-race-*")).unlink()
    assert "leaderboard.md" in invoke_cli("report", "--verify", status=1).stdout


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([make_evaluation("m", "race", 100)], "no record of clean accuracy"),
        (make_model_records("m", 190), "misclassified when clean"),
        (
            [
                make_evaluation("m", "clean", 9).model_copy(
                    update={"model": make_model_info("m").model_copy(update={"training": "x"})}
                )
            ],
            "no training",
        ),
    ],
)
def test_publish_rejects_inconsistent_records(records, message):
    save_records(records, "runs/records")
    assert message in get_usage_error("publish")
    assert not Path("results").exists()


@pytest.mark.parametrize("name", ["_leaderboard", "baselines", "figures", "My Study", "../up"])
def test_publish_rejects_reserved_or_invalid_collection_name(name):
    save_records(RECORDS, "runs/records")
    assert f"--collection {name!r}" in get_usage_error("publish", "--collection", name)
    assert not Path("results").exists()


def test_model_name_with_parent_path_stays_inside_workspace_and_results():
    weights = CHECKPOINT_ARGS[-1].replace("given=", "../../up=")
    output = run_json("--arch", "small-cnn", "--weights", weights, "--n", 5, "--save-examples")
    assert output["cells"][0]["model"] == "../../up"
    assert len(list(Path("runs/records").iterdir())) == 2
    assert Path(output["examples"][0]).parent == Path("runs/examples")
    invoke_cli("publish")
    assert {path.parent for path in list_result_files()} == {Path("results/_leaderboard/up")}


@COLLECTIONS
def test_new_records_are_stored_by_collection_and_model(arguments, flat_directory, nested_directory):
    run_publish(RECORDS, *arguments)
    assert {path.parent for path in list_result_files()} == {Path(nested_directory, slug) for slug in ("model-a", "b")}
    assert "1 records" in run_publish([UPDATED_RECORD], *arguments)
    assert len(list_result_files()) == len(RECORDS)
    assert not Path("reports/_leaderboard").exists()


@COLLECTIONS
def test_flat_records_are_updated_in_place(arguments, flat_directory, nested_directory):
    save_records(RECORDS, flat_directory)
    before = read_files("results")
    assert "0 records" in run_publish(RECORDS, *arguments)
    assert read_files("results") == before
    assert "1 records" in run_publish([UPDATED_RECORD], *arguments)
    assert read_files("results").keys() == before.keys()
    assert load_record(Path(flat_directory, get_file_name(UPDATED_RECORD))) == UPDATED_RECORD


@COLLECTIONS
def test_reports_are_identical_for_flat_mixed_and_nested_layouts(arguments, flat_directory, nested_directory):
    reports = []
    for flat_records in ([], RECORDS[::3], RECORDS):
        save_records(flat_records, flat_directory)
        run_publish(RECORDS, *arguments)
        assert len(list_result_files()) == len(RECORDS)
        invoke_cli("report", "--verify")
        reports.append(read_files("reports"))
        shutil.rmtree("results")
        shutil.rmtree("reports")
    assert reports[0] == reports[1] == reports[2]


@COLLECTIONS
def test_equal_copies_count_once_and_are_both_updated(arguments, flat_directory, nested_directory):
    run_publish(RECORDS, *arguments)
    save_records(RECORDS, flat_directory)
    invoke_cli("report", "--verify")
    assert "1 records" in run_publish([UPDATED_RECORD], *arguments)
    assert [load_record(path) for path in Path("results").rglob(get_file_name(UPDATED_RECORD))] == [UPDATED_RECORD] * 2


@COLLECTIONS
def test_conflicting_copies_are_rejected(arguments, flat_directory, nested_directory):
    run_publish(RECORDS, *arguments)
    save_records([UPDATED_RECORD], flat_directory)
    before, name = read_files("results"), get_file_name(UPDATED_RECORD)
    expected = f"{Path(flat_directory, name)} and {Path(nested_directory, 'b', name)} are different versions"
    assert expected in get_usage_error("publish", *arguments)
    assert expected in get_usage_error("report", "--verify")
    assert read_files("results") == before


@pytest.mark.parametrize("directory", ["results", "results/_leaderboard/b"])
def test_record_with_path_in_its_label_is_renamed_within_its_directory(directory):
    records = [make_evaluation("b", "clean", 180), make_evaluation("b", "replay[file=/home/ann/x.npy]", 90, "replay")]
    save_records(records, directory)
    assert "1 records" in run_publish(records)
    assert [path.parent for path in list_result_files()] == [Path(directory)] * 2
    assert not any("ann" in path.name + path.read_text() for path in list_result_files())


def test_renamed_record_is_updated_without_duplicate():
    save_records(RECORDS, "results")
    path = Path("results", get_file_name(UPDATED_RECORD)).rename("results/renamed.json")
    run_publish([UPDATED_RECORD])
    assert load_record(path) == UPDATED_RECORD
    assert len(list_result_files()) == len(RECORDS)


def test_user_directories_are_not_loaded_as_collections_or_models():
    for directory in ("results/workspace/records", "results/_leaderboard/backup", "results/study/old"):
        save_records([UPDATED_RECORD], directory)
    write_file("results/logs/run/metrics-202701081200.json", "not JSON")
    write_file("results/_leaderboard/b/notes.json", '{"loss": 1}')
    before = read_files("results")
    assert "4 records" in run_publish(RECORDS)
    assert before.items() <= read_files("results").items()
    assert list(Path("reports").glob("*/report.md")) == []
    assert "35.0" not in Path("reports/report.md").read_text(encoding="utf-8")


def test_truncated_record_in_model_directory_is_rejected():
    run_publish(RECORDS)
    path = Path("results/_leaderboard/b", get_file_name(UPDATED_RECORD))
    path.write_text(path.read_text()[:50])
    assert str(path) in get_usage_error("report", "--verify")


@pytest.mark.parametrize("name", ["results/study", "results/study/b"])
def test_publish_writes_nothing_if_user_file_has_name_of_directory(name):
    path = write_file(name, "mine")
    save_records(RECORDS, "runs/records")
    assert f"cannot store records in {path}" in get_usage_error("publish", "--collection", "study")
    assert list_result_files() == {path}


def test_repository_records_are_in_model_directories_and_load_with_every_field():
    paths = sorted(path for path in (ROOT / "results").rglob("*.json") if path.parent.name != "baselines")
    if not paths:
        pytest.skip("results/ is not part of this copy")
    for path in paths:
        record = load_record(path)
        assert record.model_dump(mode="json") == json.loads(path.read_text())
        assert path.relative_to(ROOT / "results").parts[1:] == (slugify(record.model.name), get_file_name(record))

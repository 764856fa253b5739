"""A corrupt file in a workspace is recomputed, and reading a workspace changes nothing."""

import json
from pathlib import Path

import pytest

from support import (
    CHECKPOINT_ARGS,
    SMALL_RUN_ARGS,
    get_deterministic_results,
    get_usage_error,
    read_tree,
    run_json,
    write_file,
)


@pytest.mark.parametrize(
    "pattern", ["shards/*.json", "records/*.json", "trainings/*/training.json", "trainings/*/*.safetensors"]
)
def test_workspace_file_that_is_truncated_is_recomputed(pattern, caplog):
    arguments = ["--defense", "natural", *SMALL_RUN_ARGS]
    expected = get_deterministic_results(run_json(*arguments))
    path = sorted(Path("runs").glob(pattern))[0]
    path.write_bytes(path.read_bytes()[:-40])
    files_before = read_tree("runs")
    is_job_affected = not pattern.startswith("records")
    assert (run_json(*arguments, "--dry-run")["remaining"] > 0) == is_job_affected
    assert read_tree("runs") == files_before, "a dry run must not change the workspace"
    caplog.clear()
    assert get_deterministic_results(run_json(*arguments)) == expected
    assert caplog.text.count(path.name) == 1
    assert path.read_bytes() != files_before[path]


def test_workspace_shard_with_corrupt_input_digests_is_recomputed():
    source = """
        from pathlib import Path
        from epsbench import Attack
        class Fade(Attack):
            name = "fade"
            trusts_gradients = False
            def propose(self, model, batch, threat):
                return threat.project(batch.images * float(Path("gain.txt").read_text()), batch.images)
    """
    arguments = [*CHECKPOINT_ARGS, "--plugin", write_file("fade.py", source), "--attack", "fade", "--eps", 0.99]
    write_file("gain.txt", "1")
    assert run_json(*arguments)["cells"][1]["accuracy"] > 0.9
    (path,) = Path("runs/inputs").iterdir()
    path.write_text("{")
    write_file("gain.txt", "0")
    assert run_json(*arguments)["cells"][1]["accuracy"] < 0.3


def test_workspace_weights_that_were_altered_are_retrained():
    run_json("--defense", "natural", *SMALL_RUN_ARGS, "--attack", "clean")
    (path,) = Path("runs").glob("trainings/*/*.safetensors")
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    assert "is corrupt" in run_json("--defense", "natural", *SMALL_RUN_ARGS, status=1)["failures"]["race on natural"]
    assert run_json("--defense", "natural", *SMALL_RUN_ARGS)["complete"]


@pytest.mark.parametrize("directory", ["records", "shards"])
def test_workspace_file_of_a_newer_format_is_rejected_and_kept(directory):
    run_json(*CHECKPOINT_ARGS, "--n", 10)
    path = sorted(Path("runs", directory).iterdir())[0]
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert f"{path.name} has format version 99" in get_usage_error("run", *CHECKPOINT_ARGS, "--n", 10)
    assert path.read_text() == newer

"""Runs lose no work when their processes are killed, time out, fill the disk or share a workspace."""

import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from PIL import Image

from support import (
    CHECKPOINT_ARGS,
    DIGITS_WEIGHTS,
    SMALL_RUN_ARGS,
    get_deterministic_results,
    invoke_cli,
    run_json,
    start_process,
    wait_for_exit,
    wait_until,
    write_file,
)

PLUGIN_SOURCE = """
    import os, signal, time
    from pathlib import Path
    import torch
    from epsbench import Attack
    from epsbench_attacks.gradient import Pgd
    from epsbench_defenses.armor.presets import ArmorTrades
    from epsbench_defenses.baselines import Natural
    from epsbench_defenses.ssds import SsdsP

    def log_and_block(step):
        '''Log `step`, and block while the file 'block STEP' exists.'''
        with open("work.log", "a") as log:
            print(step, file=log)
        while Path(f"block {step}").exists():
            Path("blocked").touch()
            time.sleep(0.02)

    class Blocking:
        def objective(self, setup):
            objective = super().objective(setup)
            start_epoch = objective.start_epoch
            objective.start_epoch = lambda epoch: (log_and_block(f"epoch {epoch}"), start_epoch(epoch))
            return objective

    class BlockingSsds(Blocking, SsdsP):
        name = "blocking-ssds"

    class BlockingArmor(Blocking, ArmorTrades):
        name = "blocking-armor"
        steps: int = 1
        dual_rate: float = 0.01

    class BlockingPgd(Pgd):
        name = "blocking-pgd"
        shard_size = 20
        def propose(self, model, batch, threat):
            log_and_block(f"shard {int(batch.indices[0]) // 20}")
            return super().propose(model, batch, threat)

    class Crash(Natural):
        name = "crash"
        def objective(self, setup):
            os.kill(os.getpid(), signal.SIGKILL)

    class OutOfMemory(Attack):
        name = "oom"
        def propose(self, model, batch, threat):
            raise torch.OutOfMemoryError("no memory")

    original_fsync = os.fsync
    def truncate_and_block(descriptor):
        if Path("block write").exists() and list(Path("runs").glob("trainings/*/checkpoint.pt")):
            os.ftruncate(descriptor, 1000)
            log_and_block("write")
        original_fsync(descriptor)
    if Path("block write").exists():
        os.fsync = truncate_and_block
"""
RECIPE_ARGS = [
    *("--epochs", 4, "--n", 60),
    *("--set", "recipe.validation=30", "--set", "recipe.crop=1", "--set", "recipe.train_images=500"),
]


def make_blocking_run_args(defense):
    return [
        "--plugin",
        write_file("blocking_plugins.py", PLUGIN_SOURCE),
        "--defense",
        defense,
        "--attack",
        "blocking-pgd",
        *RECIPE_ARGS,
    ]


def pop_logged_steps():
    lines = Path("work.log").read_text().splitlines()
    Path("work.log").unlink()
    return lines


@pytest.mark.parametrize(
    ("defense", "step", "signal_number", "first_repeated_step"),
    [
        ("blocking-ssds", "epoch 2", signal.SIGKILL, "epoch 2"),
        ("blocking-armor", "epoch 3", signal.SIGTERM, "epoch 3"),
        ("blocking-ssds", "shard 1", signal.SIGINT, "shard 1"),
        ("blocking-armor", "shard 2", signal.SIGKILL, "shard 2"),
        ("blocking-ssds", "write", signal.SIGKILL, "epoch 1"),
    ],
)
def test_killed_run_resumes_to_the_same_result(defense, step, signal_number, first_repeated_step):
    arguments = make_blocking_run_args(defense)
    uninterrupted, all_steps = run_json(*arguments, "--out", "uninterrupted"), pop_logged_steps()
    block_file = write_file(f"block {step}", "")
    process = start_process(
        "run", *arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    wait_until(Path("blocked").exists, process)
    process.send_signal(signal_number)
    wait_for_exit(process, 130 if signal_number == signal.SIGINT else -signal_number)
    block_file.unlink(), pop_logged_steps()
    assert get_deterministic_results(run_json(*arguments)) == get_deterministic_results(uninterrupted)
    assert pop_logged_steps() == all_steps[all_steps.index(first_repeated_step) :]
    assert not list(Path("runs").rglob("checkpoint.pt"))


def test_time_limit_stops_the_run_and_checkpoints_can_be_dropped(monkeypatch):
    arguments = make_blocking_run_args("blocking-ssds")
    uninterrupted, _ = run_json(*arguments, "--out", "uninterrupted"), pop_logged_steps()
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now + 3600 * Path("work.log").exists())
        assert not run_json(*arguments, "--time-limit", "30m", status=3)["complete"]
    assert pop_logged_steps() == ["epoch 0"]
    shutil.copytree("runs", "copy")
    assert get_deterministic_results(run_json(*arguments)) == get_deterministic_results(uninterrupted)
    assert pop_logged_steps()[0] == "epoch 1"
    assert "Freed 0.0" not in invoke_cli("workspace", "--out", "copy", "--drop-checkpoints").stdout
    assert not list(Path("copy").rglob("checkpoint.pt"))
    assert "blocking-ssds" in invoke_cli("workspace", "--drop-checkpoints").stdout
    assert run_json(*arguments, "--dry-run")["remaining"] == 0


def test_every_executor_gives_the_same_results():
    arguments = ["--defense", "natural,ssds-p", "--attack", "pgd-5,race,transfer", *SMALL_RUN_ARGS]
    expected = get_deterministic_results(run_json(*arguments, "--out", "inline"))
    process = start_process("run", "--json", *arguments, "--device", "cpu,cpu", "--out", "processes")
    assert get_deterministic_results(wait_for_exit(process)) == expected
    shutil.copytree("inline", "submitit")
    for shard in sorted(Path("submitit/shards").iterdir())[:2]:
        shard.unlink()
    process = start_process("run", "--json", *arguments, "--executor", "submitit", "--workers", 2, "--out", "submitit")
    assert get_deterministic_results(wait_for_exit(process)) == expected


def test_workers_load_an_external_model_and_image_folder_like_the_parent(digits):
    for index, label in enumerate(digits.labels[:30].tolist()):
        image = Image.fromarray((255 * digits.images[index, 0]).byte().numpy())
        image.resize((9, 9)).convert("RGB").save(write_file(f"images/{label}/{index}.png", ""))
    write_file("models/sizes.py", "SHAPE = 1, 8, 8")
    source = """
        from sizes import SHAPE
        from epsbench.models.architectures import small_cnn
        def build(): return small_cnn(SHAPE, 10)
    """
    arguments = ["--model", f"{write_file('models/net.py', source)}:build", "--weights", DIGITS_WEIGHTS]
    arguments += ["--attack", "fgsm", "--dataset", "images", "--image-size", 8, "--json"]
    output = wait_for_exit(start_process("run", *arguments, "--workers", 2, "--out", "workers"))
    assert get_deterministic_results(output) == get_deterministic_results(run_json(*arguments))


def test_job_failure_is_isolated():
    arguments = [
        "--plugin",
        write_file("blocking_plugins.py", PLUGIN_SOURCE),
        "--defense",
        "crash,natural,fgsm",
        "--attack",
        "oom,fgsm",
        *SMALL_RUN_ARGS,
    ]
    write_file("s.toml", 'defenses = [{ name = "fgsm", recipe = { lr = 1e30 } }]')
    output = wait_for_exit(start_process("run", "--json", "--study", "s.toml", *arguments, "--workers", 2), status=1)
    assert [(cell["model"], cell["attack"]) for cell in output["cells"]] == [("natural", "clean"), ("natural", "fgsm")]
    reasons = {"train crash": "process died", "train fgsm": "diverged", "oom on natural": "OutOfMemoryError"}
    assert output["failures"].keys() == reasons.keys()
    assert all(reason in output["failures"][job] for job, reason in reasons.items())
    assert "Missing: fgsm on crash" in Path("runs/report.md").read_text(encoding="utf-8")


def test_workers_do_not_outlive_a_killed_parent():
    write_file("block epoch 1", "")
    process = start_process("run", *make_blocking_run_args("blocking-ssds"), "--workers", 2)
    wait_until(Path("blocked").exists, process)
    process.kill()
    process.communicate(timeout=30)  # Returns only once every process that shares its pipes has gone.
    assert process.returncode == -signal.SIGKILL


def test_two_commands_in_one_workspace_share_the_work():
    arguments, block_file = make_blocking_run_args("blocking-ssds"), write_file("block epoch 1", "")
    first, second = (start_process("run", "--json", *arguments) for _ in range(2))
    wait_until(Path("blocked").exists, first)
    time.sleep(2)
    block_file.unlink()
    assert wait_for_exit(first)["cells"] == wait_for_exit(second)["cells"]
    assert sorted(pop_logged_steps()) == [*(f"epoch {k}" for k in range(4)), *(f"shard {k}" for k in range(3))]


def test_full_disk_gives_a_clear_error_and_keeps_finished_work():
    arguments = ["--defense", "natural", *CHECKPOINT_ARGS, *SMALL_RUN_ARGS, "--json"]
    limited = start_process(
        "run", *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    )
    assert "cannot write" in wait_for_exit(limited, status=1)["failures"]["train natural"]
    assert not list(Path("runs").rglob("*.partial"))
    remaining = [job["job"] for job in run_json(*arguments, "--dry-run")["jobs"] if not job["done"]]
    assert remaining == ["train natural", "clean on natural", "race on natural"]


def is_slurm_running():
    return (
        bool(shutil.which("sinfo")) and subprocess.run(["timeout", "5", "sinfo"], capture_output=True).returncode == 0
    )


@pytest.mark.skipif(not is_slurm_running(), reason="needs a running Slurm; see scripts/slurm-node.sh")
def test_slurm_requeues_a_preempted_job_and_resumes_a_cancelled_one():
    def list_running_jobs():
        return subprocess.check_output(["squeue", "-h", "-t", "R", "-o", "%i"], text=True).split()

    arguments = make_blocking_run_args("blocking-ssds")
    uninterrupted, _ = run_json(*arguments, "--out", "uninterrupted"), pop_logged_steps()
    slurm_args = ["run", "--json", *arguments, "--executor", "slurm", "--slurm", "timeout_min=20"]
    first, second = write_file("block epoch 1", ""), write_file("block epoch 2", "")
    process = start_process(*slurm_args)
    wait_until(Path("blocked").exists, process)
    subprocess.run(["scancel", "--signal=USR2", *list_running_jobs()], check=True)
    wait_until(lambda: Path("work.log").read_text().count("epoch 1") == 2, process)
    first.unlink()
    wait_until(lambda: "epoch 2" in Path("work.log").read_text(), process)
    subprocess.run(["scancel", *list_running_jobs()], check=True)
    assert "CANCELLED" in wait_for_exit(process, status=1)["failures"]["train blocking-ssds"]
    assert pop_logged_steps() == ["epoch 0", "epoch 1", "epoch 1", "epoch 2"]
    second.unlink()
    assert get_deterministic_results(wait_for_exit(start_process(*slurm_args))) == get_deterministic_results(
        uninterrupted
    )
    assert pop_logged_steps()[0] == "epoch 2"

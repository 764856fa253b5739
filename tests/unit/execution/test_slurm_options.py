"""`--slurm` options reach the batch script."""

import pytest
from submitit.slurm.slurm import _make_sbatch_string

from epsbench.config.options import ExecutionOptions
from epsbench.execution.slurm import build_submitit_parameters


def make_script(*options, device="cuda", world_size=1, has_groups=False):
    parameters = build_submitit_parameters(
        ExecutionOptions.parse({"executor": "slurm", "device": device, "slurm": options}), world_size, has_groups
    )
    parameters = {key: value for key, value in parameters.items() if key not in ("name", "timeout_min")}
    parameters["ntasks_per_node"] = parameters.pop("tasks_per_node", None)
    return _make_sbatch_string("job", "logs", **parameters).splitlines()


def test_setup_teardown_and_srun_arguments_are_shell_text():
    script = make_script(
        "setup=module load cuda\nsource env/bin/activate", "teardown=echo done", "srun_args=-l --mpi=none"
    )
    assert {"module load cuda", "source env/bin/activate", "echo done"} <= set(script)
    assert any(line.startswith("srun") and " -l --mpi=none " in line for line in script)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["#SBATCH --gpus-per-node=1"]),
        (["gres=gpu:a100:2"], ["#SBATCH --gres=gpu:a100:2"]),
        (["gpus-per-task=1"], ["#SBATCH --gpus-per-task=1"]),
        (["gres=tmp:10G"], ["#SBATCH --gpus-per-node=1"]),
    ],
)
def test_gpu_is_requested_once(options, expected):
    assert [
        line for line in make_script(*options) if line.startswith(("#SBATCH --gpu", "#SBATCH --gres=gpu"))
    ] == expected


@pytest.mark.parametrize(
    ("request_options", "group_request", "single_request"),
    [([], "gpus-per-node=4", "gpus-per-node=1"), (["gres=gpu:a100:4"], "gres=gpu:a100:4", "gres=gpu:a100:1")],
)
def test_group_spans_nodes_and_other_jobs_take_one_gpu(request_options, group_request, single_request):
    group, single = (make_script("nodes=2", *request_options, world_size=size, has_groups=True) for size in (8, 1))
    assert {"#SBATCH --nodes=2", "#SBATCH --ntasks-per-node=4", f"#SBATCH --{group_request}"} <= set(group)
    assert {"#SBATCH --nodes=1", f"#SBATCH --{single_request}"} <= set(single)


def test_gres_implies_that_the_jobs_run_on_a_gpu():
    assert ExecutionOptions.parse({"slurm": "gres=gpu:1"}).has_slurm_gpu_request
    assert not ExecutionOptions.parse({"slurm": "partition=gpu"}).has_slurm_gpu_request

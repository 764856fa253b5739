"""Reports each epoch of a training to the user's callback and to TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from epsbench.core.epoch_report import EpochReport
from epsbench.core.files import slugify
from epsbench.core.records import Epoch
from epsbench.planning.jobs import TrainingJob

type HistoryListener = Callable[[list[Epoch]], None]


def make_epoch_report(job: TrainingJob, history: list[Epoch]) -> EpochReport:
    """Return the report of the last epoch of `history`."""
    epoch = history[-1]
    return EpochReport(
        model=job.model_name,
        threat=job.threat,
        seed=job.seed,
        epoch=len(history),
        epoch_count=job.recipe.epochs,
        loss=epoch.loss,
        clean=epoch.clean,
        robust=epoch.robust,
        seconds=epoch.cost.seconds,
        metrics=dict(epoch.metrics),
    )


@contextmanager
def open_tensorboard_log(job: TrainingJob, workspace_directory: Path) -> Iterator[HistoryListener]:
    """Yield a function that logs the epochs of a history that it has not seen. They replace any earlier attempt's."""
    from torch.utils.tensorboard import SummaryWriter

    directory = workspace_directory / "tensorboard" / f"{slugify(job.title.removeprefix('train '))}-{job.key[:8]}"
    for path in directory.glob("events.out.tfevents.*"):
        path.unlink()
    logged_count = 0

    def log_new_epochs(history: list[Epoch]) -> None:
        nonlocal logged_count
        for epoch_number, epoch in enumerate(history[logged_count:], logged_count + 1):
            scalars = {
                "train/loss": epoch.loss,
                "train/seconds": epoch.cost.seconds,
                "validation/clean": epoch.clean,
                "validation/robust": epoch.robust,
                **{f"defense/{name}": value for name, value in epoch.metrics.items()},
            }
            for tag, value in scalars.items():
                if value is not None:
                    writer.add_scalar(tag, value, epoch_number)
        logged_count = len(history)
        writer.flush()

    with SummaryWriter(str(directory)) as writer:
        yield log_new_epochs

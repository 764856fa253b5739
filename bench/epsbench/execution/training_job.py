"""Runs a `TrainingJob`, and stores its weights and its record."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from epsbench.config.training_inputs import inspect_recipe_inputs
from epsbench.core.defense import Defense
from epsbench.core.errors import JobError, TimeLimitReached
from epsbench.core.files import compute_digest, write_bytes
from epsbench.core.records import Epoch, ModelInfo, Training
from epsbench.core.user_code.file_reads import FileReads
from epsbench.execution.environment import JobEnvironment, use_plugin_scope
from epsbench.execution.monitoring import make_epoch_report, open_tensorboard_log
from epsbench.execution.workspace import Workspace, get_timestamp
from epsbench.models.loading.stored_architecture import serialize_weights
from epsbench.models.loading.trainable import use_architecture_scope
from epsbench.models.loading.trained import describe_trained_model
from epsbench.models.loading.weights import compute_weights_digest
from epsbench.planning.jobs import TrainingJob
from epsbench.runtime.devices import get_machine_info
from epsbench.training.loop import Trainer, TrainingResult
from epsbench.training.sharding import SingleProcess, get_processes
from epsbench.training.validation import detect_catastrophic_overfitting


def run_training_job(job: TrainingJob, environment: JobEnvironment, on_progress: Callable[[float], None]) -> None:
    """Train, unless another process has finished `job`. `on_progress` receives each completed fraction of the job.

    In a process group, only the primary process holds the lock and writes to the workspace.
    """
    workspace, processes = environment.workspace, get_processes(job.world_size)
    with workspace.get_lock(job.key) if processes.is_primary else nullcontext():
        if processes.run_on_primary(lambda: _prepare_workspace(workspace, job.key)):
            _check_deadline(environment, processes)
            if inspect_recipe_inputs(job.recipe, environment.data) != job.inputs:
                raise JobError("the architecture or a file of the recipe changed after this run began; run it again")
            defense = environment.plugins.defenses.get_instance(job.defense)
            with use_architecture_scope(job.recipe.arch), use_plugin_scope(defense) as reads:
                result = _train_model(job, defense, environment, reads, on_progress)
            if processes.is_primary:
                _save_training(job, defense, result, environment)
        if processes.is_primary:
            workspace.get_checkpoint_path(job.key).unlink(missing_ok=True)


def _prepare_workspace(workspace: Workspace, key: str) -> bool:
    """Delete what is stale or corrupt of the training `key`, and return whether it is unfinished."""
    workspace.discard_if_stale(key)
    is_unfinished = workspace.load_training(key) is None
    if is_unfinished:
        workspace.invalidate_training(key)
    return is_unfinished


def _check_deadline(environment: JobEnvironment, processes: SingleProcess) -> None:
    if processes.run_on_primary(environment.is_past_deadline):
        raise TimeLimitReached


def _train_model(
    job: TrainingJob,
    defense: Defense,
    environment: JobEnvironment,
    reads: FileReads,
    on_progress: Callable[[float], None],
) -> TrainingResult:
    dataset, workspace, epoch_count = environment.data.dataset, environment.workspace, job.recipe.epochs
    trainer = Trainer(defense, job.recipe, dataset.train, dataset.class_count, job.threat, job.seed, environment.device)
    is_primary = trainer.processes.is_primary

    def finish_epoch(history: list[Epoch]) -> None:
        if log_history:
            log_history(history)
        if environment.on_epoch:
            environment.on_epoch(make_epoch_report(job, history))
        if len(history) < epoch_count:
            _check_deadline(environment, trainer.processes)

    def save_input_digests() -> None:
        if is_primary:
            workspace.add_input_digests(job.key, reads.compute_digests())

    with ExitStack() as stack:
        is_logged = environment.writes_tensorboard and is_primary
        log_history = stack.enter_context(open_tensorboard_log(job, workspace.directory)) if is_logged else None
        checkpoint_path = workspace.get_checkpoint_path(job.key)
        return trainer.fit(
            checkpoint_path, lambda epochs: on_progress(epochs / epoch_count), finish_epoch, save_input_digests
        )


def _save_training(job: TrainingJob, defense: Defense, result: TrainingResult, environment: JobEnvironment) -> None:
    """Write the weights and then the record, whose existence marks the training as finished."""
    recipe, dataset = job.recipe, environment.data.dataset
    split = dataset.train
    # safetensors rejects tensors that share memory, as tied weights do.
    weights = {name: tensor.contiguous().clone() for name, tensor in result.model.state_dict().items()}
    wrapped_by = None if type(defense).wrap is Defense.wrap else defense.name
    stored = describe_trained_model(result.model, recipe, split.images.shape, dataset.class_count, wrapped_by)
    write_bytes(environment.workspace.get_weights_path(job.key), serialize_weights(weights, stored))
    weights_sha256 = compute_weights_digest(weights)
    record = Training(
        model=ModelInfo(
            name=job.model_name,
            family=job.family_key,
            fingerprint=compute_digest(job.family_key, weights_sha256),
            weights_sha256=weights_sha256,
            scale=_describe_scale(job, len(split)),
            training=job.key,
        ),
        defense=defense.get_info(),
        recipe=job.inputs.stored_settings,
        threat=job.threat if defense.uses_threat else None,
        seed=job.seed,
        data=environment.data.describe_split(split),
        history=result.history,
        kept_epoch=result.kept_epoch,
        flags=detect_catastrophic_overfitting(result.history, result.kept_epoch),
        machine=get_machine_info(environment.device),
        created=get_timestamp(),
    )
    record.save(environment.workspace.get_training_path(job.key))


def _describe_scale(job: TrainingJob, available_image_count: int) -> str:
    """Return `ModelInfo.scale`. Models with added data or initial weights are not ranked with the others."""
    recipe = job.recipe
    image_count = min(available_image_count, recipe.train_images or available_image_count)
    duration = "1 epoch" if recipe.epochs == 1 else f"{recipe.epochs} epochs"
    parts = [job.arch, f"{duration} on {image_count:,} images"]
    if recipe.extra_data:
        parts.append("with extra data")
    if recipe.initial_weights:
        parts.append("fine-tuned")
    return ", ".join(parts)

"""Reads a plan's finished work from the workspace, and assembles it into records."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from epsbench.config.external_models import ExternalModel
from epsbench.config.run_config import ImageRange, RunConfig
from epsbench.core.records import Evaluation, Training, join_backend_names
from epsbench.evaluation.merging import merge_outcomes
from epsbench.execution.examples import write_examples
from epsbench.execution.workspace import Workspace
from epsbench.planning.jobs import AvailableModel, TrainedModel
from epsbench.planning.planner import Plan, PlannedEvaluation, PlannedModel

type AvailableModels = Mapping[PlannedModel, AvailableModel]


@dataclass(frozen=True)
class JobSummary:
    """One line of `--dry-run`. The field names are the keys of its JSON output."""

    job: str
    done: bool
    passes: int
    """An upper estimate of the forward passes that remain."""
    arch: str | None
    """The architecture that is trained or attacked, or None if the user's code or a zoo builds the model."""


def find_available_models(plan: Plan, workspace: Workspace) -> tuple[AvailableModels, list[Training]]:
    """Return the models of `plan` whose weights exist, and one training record for each name of a trained one."""
    stored = {job.key: workspace.load_training(job.key) for job in plan.training_jobs}
    models: dict[PlannedModel, AvailableModel] = {}
    records: dict[tuple[str, str], Training] = {}
    for model in plan.models:
        if isinstance(model.origin, ExternalModel):
            models[model] = model.origin
        elif record := stored[model.origin.key]:
            info = record.model.model_copy(update={"name": model.name})
            models[model] = TrainedModel(model.origin, info)
            records[record.id, model.name] = record.model_copy(update={"model": info})
    return models, list(records.values())


def summarize_plan(plan: Plan, workspace: Workspace) -> list[JobSummary]:
    """Return what remains of each training and evaluation of `plan`."""
    models, records = find_available_models(plan, workspace)
    finished_keys = {record.id for record in records}
    summaries = []
    for job in plan.training_jobs:
        is_done = job.key in finished_keys
        summaries.append(JobSummary(job.title, is_done, 0 if is_done else job.pass_count, job.arch))
    for evaluation in plan.evaluations:
        cached = [images for images, key in _get_shard_keys(evaluation, models).items() if workspace.has_shard(key)]
        missing_count = sum(map(len, evaluation.attack.image_ranges)) - sum(map(len, cached))
        pass_count = missing_count * evaluation.passes_per_image
        summaries.append(JobSummary(evaluation.title, not missing_count, pass_count, evaluation.target.origin.arch))
    return summaries


def assemble_record(
    evaluation: PlannedEvaluation, models: AvailableModels, config: RunConfig, workspace: Workspace
) -> Evaluation | None:
    """Return the record of `evaluation`, or None if one of its models or shards is missing."""
    keys = _get_shard_keys(evaluation, models).values()
    shards = [shard for key in keys if (shard := workspace.load_shard(key, evaluation.saves_examples))]
    if len(shards) < len(evaluation.attack.image_ranges):
        return None
    attack, threat, target = evaluation.attack.plugin, evaluation.target.threat, models[evaluation.target]
    outcome = merge_outcomes([shard.outcome for shard in shards])
    class_names, published = config.data.dataset.class_names, None
    if isinstance(target, ExternalModel):
        class_names, published = target.choose_class_names(class_names), target.published
        # The inspection's findings depend on the data set, so they are added here and are not stored in the shards.
        model_notes = () if attack.role_traits.perturbs_images else target.inspection.notes
        notes, warnings = [*model_notes, *outcome.notes], [*target.inspection.warnings, *outcome.doubts]
        outcome = outcome.model_copy(update={"notes": notes, "doubts": warnings})
    return Evaluation(
        model=target.info,
        source=models[evaluation.source].info if attack.role_traits.is_transferred else None,
        attack=attack.get_info(),
        label=attack.label,
        role=attack.role,
        threat=threat,
        radii=list(attack.get_radii(threat)),
        seed=evaluation.target.seed,
        data=config.test_data,
        outcome=outcome,
        class_names=list(class_names) if class_names and not attack.role_traits.perturbs_images else None,
        published=None if attack.role_traits.perturbs_images else published,
        backend=join_backend_names(shard.backend for shard in shards),
        machine=shards[-1].machine,
        command=config.command,
        created=max(shard.created for shard in shards),
    )


def assemble_examples(
    evaluation: PlannedEvaluation, record: Evaluation, models: AvailableModels, config: RunConfig, workspace: Workspace
) -> Path:
    """Write the examples of the finished `evaluation` to one file, which is named after `record`. Return its path."""
    path = workspace.get_examples_path(record)
    shard_paths = [workspace.get_shard_examples_path(key) for key in _get_shard_keys(evaluation, models).values()]
    write_examples(path, shard_paths, config.data.test.take_subset(evaluation.attack.image_limit))
    return path


def _get_shard_keys(evaluation: PlannedEvaluation, models: AvailableModels) -> dict[ImageRange, str]:
    """Return the shard keys of `evaluation`, or none if its source or target is not in `models`."""
    if evaluation.source not in models or evaluation.target not in models:
        return {}
    return evaluation.compute_shard_keys(models[evaluation.source], models[evaluation.target])

"""Expands a `RunConfig` into jobs. These functions are pure: they load no model and access no file."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from epsbench.config.external_models import ExternalModel
from epsbench.config.run_config import AttackConfig, ImageRange, RunConfig, TrainingConfig
from epsbench.core.threats import Threat
from epsbench.planning import cache_keys
from epsbench.planning.jobs import AttackJob, AvailableModel, TrainingJob


@dataclass(frozen=True, eq=False)
class PlannedModel:
    """One model of the run, under one threat and seed."""

    name: str
    title: str
    """The name, with the threat and the seed if the run has several."""
    threat: Threat
    seed: int
    origin: TrainingJob | ExternalModel


@dataclass(frozen=True)
class PlannedEvaluation:
    """One attack on one model, which produces one record."""

    attack: AttackConfig
    attack_key: str
    source: PlannedModel
    """The model that examples are generated on. It differs from `target` only in a transfer attack."""
    target: PlannedModel
    saves_examples: bool

    @property
    def title(self) -> str:
        plugin = self.attack.plugin
        if plugin.role_traits.is_transferred:
            return f"{plugin.label} from {self.source.name} on {self.target.title}"
        return f"{plugin.label} on {self.target.title}"

    @property
    def passes_per_image(self) -> int:
        """Transfer examples are generated once, in the source's own evaluation, and only scored in the others."""
        return self.attack.plugin.passes() if self.source is self.target else 1

    def compute_shard_keys(self, source: AvailableModel, target: AvailableModel) -> dict[ImageRange, str]:
        """Return the key of each shard. The keys depend on the weights, so they are unknown until training ends."""
        fingerprints = source.info.fingerprint, target.info.fingerprint
        return {
            image_range: cache_keys.compute_shard_key(self.attack_key, image_range, self.target.seed, fingerprints)
            for image_range in self.attack.image_ranges
        }


@dataclass(frozen=True)
class Plan:
    models: tuple[PlannedModel, ...]
    training_jobs: tuple[TrainingJob, ...]
    """Models with the same training key share one job."""
    evaluations: tuple[PlannedEvaluation, ...]


def build_plan(config: RunConfig, stored_keys: Container[str] = ()) -> Plan:
    """Return the trainings and the evaluations that `config` asks for.

    A training continues under its format-1 key if only that is in `stored_keys`, the keys of the workspace's trainings.
    """
    plan_model = partial(_plan_model, config, stored_keys)
    all_models: list[PlannedModel] = []
    evaluations: list[PlannedEvaluation] = []
    for threat in config.threats:
        for seed in config.seeds:
            models = [plan_model(each, threat, seed) for each in config.trainings if threat in each.threats]
            models += [plan_model(each, threat, seed) for each in config.external_models[threat]]
            extra_sources = [plan_model(each, threat, seed) for each in filter(None, [config.transfer_source])]
            all_models += [*models, *extra_sources]
            evaluations += _plan_evaluations(config, threat, models, [*extra_sources, *models])
    training_jobs: dict[str, TrainingJob] = {}
    for model in all_models:
        if isinstance(model.origin, TrainingJob):
            training_jobs.setdefault(model.origin.key, model.origin)
    return Plan(tuple(all_models), tuple(training_jobs.values()), tuple(evaluations))


def build_attack_jobs(
    plan: Plan, models: Mapping[PlannedModel, AvailableModel], is_cached: Callable[[str, bool], bool]
) -> list[AttackJob]:
    """Return the jobs for the missing shards of the evaluations whose source and target are both in `models`.

    `is_cached(key, with_examples)` tells whether a shard exists. Shards that share their examples share one job.
    """
    jobs: dict[str, AttackJob] = {}
    for evaluation in plan.evaluations:
        source, target, attack = models.get(evaluation.source), models.get(evaluation.target), evaluation.attack
        if source is None or target is None:
            continue
        job_keys = evaluation.compute_shard_keys(source, source)
        for image_range, shard_key in evaluation.compute_shard_keys(source, target).items():
            if is_cached(shard_key, evaluation.saves_examples):
                continue
            job = AttackJob(
                key=job_keys[image_range],
                title=f"{attack.plugin.label} on {evaluation.source.title}",
                pass_count=len(image_range) * attack.plugin.passes(),
                threat=evaluation.target.threat,
                seed=evaluation.target.seed,
                attack=attack.spec,
                image_limit=attack.image_limit,
                image_range=image_range,
                source=source,
                targets={},
                saves_examples=evaluation.saves_examples,
            )
            jobs.setdefault(job.key, job).targets[shard_key] = target
    return list(jobs.values())


def _plan_model(
    config: RunConfig, stored_keys: Container[str], model: TrainingConfig | ExternalModel, threat: Threat, seed: int
) -> PlannedModel:
    name = title = model.info.name if isinstance(model, ExternalModel) else model.label
    if len(config.threats) > 1:
        title += f", {threat}"
    if len(config.seeds) > 1:
        title += f", seed {seed}"
    if isinstance(model, ExternalModel):
        return PlannedModel(name, title, threat, seed, model)
    train_threat = config.train_threat or threat
    family_key = cache_keys.compute_family_key(model, train_threat)
    keys = cache_keys.list_training_keys(model, family_key, seed)
    image_count = min(model.data.n, model.recipe.train_images or model.data.n)
    job = TrainingJob(
        key=next((key for key in keys if key in stored_keys), keys[0]),
        title=f"train {title.replace(f', {threat}', '') if config.train_threat else title}",
        pass_count=model.plugin.passes() * model.recipe.epochs * image_count,
        threat=train_threat,
        seed=seed,
        model_name=name,
        family_key=family_key,
        defense=model.spec,
        recipe=model.recipe,
        inputs=model.inputs,
    )
    return PlannedModel(name, title, threat, seed, job)


def _plan_evaluations(
    config: RunConfig, threat: Threat, targets: list[PlannedModel], transfer_sources: list[PlannedModel]
) -> Iterator[PlannedEvaluation]:
    """Yield every direct attack on each of `targets`, and then the transfer attacks."""
    attacks = [attack for attack in config.attacks if threat in attack.threats]
    direct = [attack for attack in attacks if not attack.plugin.role_traits.is_transferred]
    transferred = [attack for attack in attacks if attack.plugin.role_traits.is_transferred]
    combinations = [(attack, target, target) for target in targets for attack in direct]
    if len(transfer_sources) > 1 or config.trainings:  # `--attack all` skips transfer on a single external model.
        combinations += [
            (attack, source, target) for attack in transferred for source in transfer_sources for target in targets
        ]
    for attack, source, target in combinations:
        saves_examples = config.execution.save_examples and attack.plugin.role_traits.can_save_examples
        yield PlannedEvaluation(attack, cache_keys.compute_attack_key(attack, threat), source, target, saves_examples)

"""Runs an `AttackJob`, and stores one shard for each of its targets."""

import io

import numpy as np

from epsbench.core.files import write_bytes
from epsbench.core.records import Outcome, Shard, join_backend_names
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.user_code.file_reads import FileReads
from epsbench.data.image_files import FileImages
from epsbench.evaluation.direct import DirectEvaluation
from epsbench.evaluation.evaluator import generate_examples, score_examples
from epsbench.evaluation.samples import SAMPLE_COUNT, encode_sample_images
from epsbench.execution.environment import CorruptWeightsError, JobEnvironment, PassCounts, use_plugin_scope
from epsbench.execution.workspace import get_timestamp
from epsbench.planning.jobs import AttackJob, AvailableModel
from epsbench.runtime.backends.base import ReferenceBackend
from epsbench.runtime.devices import get_machine_info


def run_attack_job(job: AttackJob, environment: JobEnvironment, pass_counts: PassCounts) -> None:
    """Compute those shards of `job` that no other process has finished."""
    workspace = environment.workspace
    with workspace.get_lock(job.key):
        targets = {key: model for key, model in job.targets.items() if not workspace.has_shard(key, job.saves_examples)}
        if not targets:
            return
        environment.check_deadline()
        try:
            _compute_shards(job, targets, environment, pass_counts)
        except CorruptWeightsError as error:
            workspace.invalidate_training(error.training_key)
            raise


def _compute_shards(
    job: AttackJob, targets: dict[str, AvailableModel], environment: JobEnvironment, pass_counts: PassCounts
) -> None:
    start, attack = job.image_range.start, environment.plugins.get_attack(job.attack)
    all_images, stop = environment.data.test.take_subset(job.image_limit), job.image_range.stop
    images = all_images.get_range(start, stop)
    if isinstance(images.images, FileImages) and not isinstance(attack, DirectEvaluation):
        # The next job is usually the next shard, whose images are then decoded while the model runs.
        images.images.prefetch_pixels(all_images.indices[start : 2 * stop - start])
    batch = None if isinstance(attack, DirectEvaluation) else images.load_batch(environment.device)
    with (
        use_plugin_scope(attack) as attack_reads,
        environment.use_model_scope(job.source) as source_reads,
        fork_seeded_rng("attack", job.seed, attack.name, start),
    ):
        source = environment.get_optimized_model(job.source, pass_counts)
        if isinstance(attack, DirectEvaluation):
            source.state.used_backends.clear()
            outcome = attack.evaluate_images(source, images, job.threat, environment.device)
            backend = join_backend_names(source.state.used_backends) or ReferenceBackend.name
            for key in targets:
                _save_shard(key, outcome, backend, [attack_reads, source_reads], environment)
            return
        assert batch is not None
        proposal = generate_examples(attack, source, batch, job.threat)
    for key, target in targets.items():
        is_source = target.info.fingerprint == job.source.info.fingerprint
        is_clean_correct = proposal.is_clean_correct if is_source else None
        with environment.use_model_scope(target) as target_reads, fork_seeded_rng("score", job.seed, start):
            model = environment.get_optimized_model(target, pass_counts)
            outcome, examples = score_examples(proposal, attack, model, batch, job.threat, is_clean_correct)
            if start == 0 and attack.role_traits.stores_sample_images:
                predictions = model.compute_scored_logits(examples[:SAMPLE_COUNT]).argmax(dim=1).tolist()
                classes = list(zip(batch.labels.tolist(), predictions, strict=False))
                samples = encode_sample_images(batch.images, examples)
                outcome = outcome.model_copy(update={"samples": samples, "sample_classes": classes})
        environment.workspace.discard_if_stale(key)  # A stale shard must not be paired with the new examples.
        if job.saves_examples:
            buffer = io.BytesIO()
            np.save(buffer, examples.cpu().numpy())
            write_bytes(environment.workspace.get_shard_examples_path(key), buffer.getvalue())
        _save_shard(key, outcome, proposal.backend, [attack_reads, source_reads, target_reads], environment)


def _save_shard(key: str, outcome: Outcome, backend: str, reads: list[FileReads], environment: JobEnvironment) -> None:
    workspace = environment.workspace
    workspace.discard_if_stale(key)
    for each in reads:
        workspace.add_input_digests(key, each.compute_digests())
    shard = Shard(
        outcome=outcome, backend=backend, machine=get_machine_info(environment.device), created=get_timestamp()
    )
    shard.save(workspace.get_shard_path(key))

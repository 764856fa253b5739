"""Merging of per-shard outcomes into the outcome of one evaluation."""

from epsbench.core.records import Cost, Outcome

_OPTIONAL_LISTS = ("labels", "distances", "certified_radii", "target_hits")


def merge_outcomes(outcomes: list[Outcome]) -> Outcome:
    indices = [index for outcome in outcomes for index in outcome.image_indices]
    progress_curves = [outcome.progress for outcome in outcomes if outcome.progress]
    is_stochastic = outcomes[0].expected_correct is not None
    return Outcome(
        indices=None if indices == list(range(len(indices))) else indices,
        withstood=[count for outcome in outcomes for count in outcome.withstood],
        expected_correct=sum(outcome.expected_correct or 0 for outcome in outcomes) if is_stochastic else None,
        rescued=sum(outcome.rescued for outcome in outcomes),
        spill=max(outcome.spill for outcome in outcomes),
        progress=[sum(counts) for counts in zip(*progress_curves, strict=True)],
        **{
            name: [value for each in outcomes for value in getattr(each, name) or []] or None
            for name in _OPTIONAL_LISTS
        },
        samples=outcomes[0].samples,
        sample_classes=outcomes[0].sample_classes,
        notes=list(dict.fromkeys(note for outcome in outcomes for note in outcome.notes)),
        doubts=list(dict.fromkeys(warning for outcome in outcomes for warning in outcome.doubts)),
        cost=Cost.from_parts(outcome.cost for outcome in outcomes),
    )

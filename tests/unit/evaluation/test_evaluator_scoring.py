"""The evaluator validates candidates, and scores NaN logits, stochastic models and transferred examples."""

import pytest
import torch

import epsbench
from epsbench import Attack
from epsbench.core.errors import JobError
from support import WrappedModel, evaluate_attack, evaluate_attacks, make_linear_problem

INVALID_CANDIDATES = {
    "far": lambda images: 1 - images,
    "nan": lambda images: images * torch.nan,
    "in place": lambda images: images.mul_(-1).add_(1),
}


@pytest.mark.parametrize("case", INVALID_CANDIDATES)
def test_invalid_candidates_are_projected_and_flagged(case):
    class InvalidAttack(Attack):
        name = "invalid"

        def propose(self, model, batch, threat):
            return INVALID_CANDIDATES[case](batch.images)

    model, images, labels = make_linear_problem()
    evaluation = evaluate_attack(model, images, labels, InvalidAttack, 0.01)
    assert set(evaluation["survivors"]) >= set(model.compute_survivors(images, labels, "linf", 0.01))
    assert not evaluation["reliable"]


def test_proposal_with_incorrect_shape_raises_job_error():
    class TruncatedAttack(Attack):
        name = "truncated"

        def propose(self, model, batch, threat):
            return batch.images[1:]

    with pytest.raises(JobError, match="must propose a tensor of shape"):
        evaluate_attack(*make_linear_problem(), TruncatedAttack, 0.01)


def test_nan_logits_are_scored_as_incorrect():
    model, images, _ = make_linear_problem()
    nan_model = WrappedModel(model, after=lambda logits: logits * torch.nan)
    results = epsbench.evaluate(nan_model, images, torch.zeros(len(images)), eps=0.01, attack="pgd-5,race")
    assert [evaluation["accuracy"] for evaluation in results.cells] == [0, 0, 0]


def test_stochastic_model_accuracy_is_mean_over_samples():
    model, images, labels = make_linear_problem(classes=2, n=200)
    stochastic_model = WrappedModel(model, after=lambda logits: logits * (2 * (torch.rand(len(logits), 1) < 0.75) - 1))
    clean = evaluate_attacks(stochastic_model, images, labels, "clean", 0.01)[0]
    assert clean["accuracy"] == pytest.approx(0.9 * 0.75 + 0.1 * 0.25, abs=0.02)


def test_transfer_scores_source_examples_on_target_model():
    source, images, labels = make_linear_problem(classes=2)
    target = make_linear_problem(classes=2)[0]
    target.weight.data += make_linear_problem(classes=2, seed=5)[0].weight.data / 2
    data = {"x_test": images, "y_test": labels}
    results = epsbench.run(model={"a": source, "b": target}, dataset=data, attack="transfer", eps=0.02, progress=False)
    direction = (source.weight[1] - source.weight[0]).sign().view(images.shape[1:])
    examples = images + 0.02 * direction * (1 - 2 * labels.view(-1, 1, 1, 1))
    expected = (target(examples).argmax(1) == labels) & (target(images).argmax(1) == labels)
    (evaluation,) = (
        evaluation for evaluation in results.cells if (evaluation["model"], evaluation.get("source")) == ("b", "a")
    )
    assert evaluation["survivors"] == expected.nonzero()[:, 0].tolist()
    assert results.headlines == [], "transfer alone must not yield a worst-case accuracy"

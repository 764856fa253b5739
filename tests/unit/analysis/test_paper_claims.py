"""Tests the papers' data files, the outcomes of their claims and the tables that show them."""

import pytest
from pydantic import ValidationError

from epsbench import Results
from epsbench.analysis.papers import Difference, PublishedTable, load_papers
from epsbench.config.study_files import list_built_in_studies
from epsbench.reporting.papers import build_paper_tables
from synthetic_records import make_trained_cifar_records

SSDS_ROBUST_COUNTS = {"natural": 10, "fgsm": 99, "pgd": 150, "ssds-p": 100}


def build_tables(robust_counts, **recipe):
    records = [
        record
        for name, count in robust_counts.items()
        for record in make_trained_cifar_records(name, {"clean": 180, "fgsm": count, "pgd-20": count}, **recipe)
    ]
    return {table.title: table for table in build_paper_tables(Results(records).benchmarks[0])}


def test_paper_files_are_valid_and_are_not_listed_as_studies():
    assert len(load_papers()) == 2
    assert not {"armor", "ssds"} & list_built_in_studies().keys()


@pytest.mark.parametrize("paper", load_papers())
def test_paper_refers_only_to_models_and_transfers_that_it_publishes(paper):
    transfers = {row[:2] for row in paper.transfer.published_accuracies} if paper.transfer else set()
    names = {paper.setup_model, paper.arch_model or paper.setup_model, *(claim.better for claim in paper.claims)}
    names |= {section.model for section in (paper.step_comparison, paper.replay) if section}
    names |= {name for pair in transfers for name in pair}
    for table in paper.tables:
        assert names <= table.published_accuracies.keys()
        for claim in table.transfer_claims:
            assert {(claim.better, claim.better_source), (claim.worse, claim.worse_source)} <= transfers


def test_published_table_rejects_row_of_wrong_length():
    fields = load_papers()[0].tables[0].model_dump() | {"published_accuracies": {"pgd": [1.0]}}
    with pytest.raises(ValidationError, match=r"len\(attacks\)=3"):
        PublishedTable.model_validate(fields)


def test_claims_table_shows_published_and_measured_differences():
    table = build_tables(SSDS_ROBUST_COUNTS)["The SSDS paper's claims for resnet50, beside our small-cnn"]
    assert [row for row in table.rows if row[1] == "pgd-20"] == [
        [
            "ssds-p beats natural",
            "pgd-20",
            "+33.31",
            "+45.00",
            "these two checkpoints differ, in the same direction (p < 0.001)",
        ],
        ["ssds-p beats fgsm", "pgd-20", "+36.50", "+0.50", "no clear difference (p = 1)"],
        [
            "ssds-p beats pgd",
            "pgd-20",
            "+6.62",
            "-25.00",
            "these two checkpoints differ, in the opposite direction (p < 0.001)",
        ],
    ]
    assert table.caption.endswith("Not measured here: ssds-p, autoattack.")


def test_published_architecture_selects_its_table_and_omits_contradicted_claims():
    tables = build_tables(SSDS_ROBUST_COUNTS, arch="vgg19", epochs=1000)
    assert not any("resnet50" in title for title in tables)
    assert "scale differs" not in tables["The SSDS paper (arXiv:1910.08623), vgg19"].caption
    claims = [row[:2] for row in tables["The SSDS paper's claims for vgg19"].rows]
    assert ["ssds-p beats pgd", "fgsm"] in claims
    assert ["ssds-p beats pgd", "pgd-20"] not in claims


def test_claim_about_methods_needs_seeds_and_one_network_has_one_table():
    assert [Difference(points, 0.01, True).outcome for points in (1, -1)] == ["holds", "reversed"]
    assert not any("vgg19" in title for title in build_tables(SSDS_ROBUST_COUNTS))


def test_paper_is_omitted_if_one_of_its_models_is_missing():
    assert not build_tables({"natural": 10, "pgd": 150, "ssds-p": 100})

"""A `torch.export` program gives the results of its source model for any batch size and device."""

import json
import zipfile
from pathlib import Path

import pytest
import torch

from epsbench.models.loading.adapters import Exported
from support import (
    CHECKPOINT_ARGS,
    WrappedModel,
    compute_linear_survivors,
    make_linear_classifier,
    run_json,
    run_quietly,
)

EPS = 0.005


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_exported_program_matches_source_model(is_dynamic, robust_model, digits):
    shapes = ({0: torch.export.Dim("batch")},) if is_dynamic else None
    torch.export.save(torch.export.export(robust_model, (digits.images[:7],), dynamic_shapes=shapes), "net.pt2")
    output = run_json("--model", "net.pt2", *CHECKPOINT_ARGS, "--n", 30, "--eps", 0.15)
    survivors = {cell["model"]: cell["survivors"] for cell in output["cells"] if cell["attack"] == "race"}
    assert survivors["net"] == survivors["given"]


@pytest.mark.parametrize(("min_batch_size", "max_batch_size"), [(1, 8), (5, 12)])
def test_exported_program_with_bounded_batch_size_matches_closed_form(min_batch_size, max_batch_size):
    model, images, labels = make_linear_classifier(image_count=49)
    shapes = ({0: torch.export.Dim("batch", min=min_batch_size, max=max_batch_size)},)
    torch.export.save(torch.export.export(model, (images[:6],), dynamic_shapes=shapes), "model.pt2")
    results = run_quietly(model="model.pt2", dataset={"x_test": images, "y_test": labels}, eps=EPS)
    assert results.cells[1]["survivors"] == compute_linear_survivors(model, images, labels, EPS)


def test_exported_program_runs_on_device_other_than_export_device():
    model, images, labels = make_linear_classifier()
    wrapped = WrappedModel(
        model,
        before=lambda inputs: inputs * torch.ones(1, device=inputs.device) + torch.tensor([0.0]).to(inputs.device),
    )
    torch.export.save(torch.export.export(wrapped, (images[:6],)), "cpu.pt2")
    with zipfile.ZipFile("cpu.pt2") as source, zipfile.ZipFile("cuda.pt2", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json"):
                content = json.dumps(json.loads(content)).replace('"type": "cpu"', '"type": "cuda"').encode()
            target.writestr(name, content)
    assert b'"type": "cuda"' in Path("cuda.pt2").read_bytes()
    results = run_quietly(model="cuda.pt2", dataset={"x_test": images, "y_test": labels}, eps=EPS)
    assert results.cells[1]["survivors"] == compute_linear_survivors(model, images, labels, EPS)
    assert Exported(Path("cpu.pt2")).to("meta")(images[:6].to("meta")).is_meta

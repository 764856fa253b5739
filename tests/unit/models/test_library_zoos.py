"""Models of transformers and torchvision, against each library's own pipeline on the same files."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image

import epsbench
from epsbench.api import build_run_config
from epsbench.models.loading.spec import ModelSpec
from support import DIGITS_WEIGHTS, get_usage_error, run_quietly, write_file


@pytest.fixture
def images():
    """Return the images of a folder with the classes cat and dog, in its order."""
    generator, images = np.random.default_rng(0), []
    for name, size in ("cat", (70, 90)), ("dog", (64, 64)):
        images.append(Image.fromarray(generator.integers(0, 256, (*size, 3), dtype=np.uint8)))
        images[-1].save(write_file(f"images/{name}/a.png", ""))
    return images


def compute_logits(**options):
    config = build_run_config({"dataset": "images", "attack": "clean", **options})
    ((model,),) = config.external_models.values()
    batch = config.data.test.load_batch()
    return model.source.make_loader(config.data).load(None).reference(batch.images), batch.labels.tolist()


def save_classifier(kind):
    torch.manual_seed(0)
    names = {"id2label": {0: "dog", 1: "cat"}}
    if kind == "vit":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=64, **sizes, **names))
        processor = transformers.ViTImageProcessor(size={"height": 64, "width": 64})
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **names)
        model = transformers.ResNetForImageClassification(config)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 64}, image_mean=[0.2, 0.4, 0.6])
    model.save_pretrained(kind), processor.save_pretrained(kind)
    return model.eval(), processor


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_hugging_face_logits_match_its_pipeline_and_its_class_order_is_used(kind, images):
    model, processor = save_classifier(kind)
    logits, labels = compute_logits(model=f"hf:{kind}")
    torch.testing.assert_close(logits, model(**processor(images, return_tensors="pt")).logits, atol=1e-5, rtol=0)
    assert labels == [1, 0]


def test_fixed_size_model_resizes_arrays_and_names_their_classes():
    save_classifier("vit")
    results = run_quietly(model="hf:vit", dataset={"x": torch.rand(4, 3, 8, 8), "y": [0, 1, 0, 1]}, attack="fgsm")
    assert "| dog | cat |" in results.report.read_text(encoding="utf-8")


def test_backbone_and_unknown_names_are_rejected(images):
    save_classifier("resnet")[0].resnet.save_pretrained("resnet")
    for model, message in [
        ("hf:resnet", "not a trained classifier"),
        ("hf:images", "transformers could not load"),
        ("torchvision:resnet19", "did you mean resnet18"),
        ("torchvision:resnet18.v9", "IMAGENET1K_V1"),
    ]:
        assert message in get_usage_error("run", "--dataset", "images", "--model", model)


@pytest.mark.parametrize(
    ("name", "file_name", "tag"),
    [("mobilenet_v2", "tuned.pth", "DEFAULT"), ("mobilenet_v2", "mobilenet_v2-b0353104.pth", "IMAGENET1K_V1")],
)
def test_torchvision_logits_match_its_transform_with_local_weights(name, file_name, tag, images):
    torch.manual_seed(0)
    transform = torchvision.models.get_model_weights(name)[tag].transforms()
    model, inputs = torchvision.models.get_model(name, num_classes=2), torch.stack(list(map(transform, images)))
    for layer in model.modules():
        layer.momentum = None  # One pass then sets BatchNorm's statistics.
    with torch.no_grad():
        model(inputs)
        expected = model.eval()(inputs)
    torch.save(model.state_dict(), file_name)
    torch.testing.assert_close(
        compute_logits(model=f"torchvision:{name}", weights=file_name)[0], expected, atol=1e-3, rtol=0
    )


def test_default_labels_tell_models_apart():
    assert [ModelSpec(source=f"wild.py:{name}").label for name in ("build", "wide")] == ["wild", "wild:wide"]
    paths = ["a/x/weights.safetensors", "b/x/weights.safetensors", "c/best.safetensors", "tuned.safetensors"]
    for path in paths:
        write_file(path, "").write_bytes(DIGITS_WEIGHTS.read_bytes())
    trained = Path("runs", run_quietly(defense="fast", attack="clean", epochs=1).trainings[0]["weights"])
    titles = [job.job.removeprefix("clean on ") for job in epsbench.plan(weights=[*paths, trained], attack="clean")]
    assert titles == [*paths[:2], "c/best", "tuned", f"fast-{trained.parent.name[:6]}"]

"""Measures the memory and the speed of streamed data sets."""

import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import epsbench
from common import BenchmarkRunner

_CLASS_COUNT = 4
_NETWORK = f"""
from torch import nn
def build():
    layers = nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, {_CLASS_COUNT}))
"""
_LOADER_SCRIPT = f"""
import sys, torch, epsbench
{_NETWORK}
class Images(torch.utils.data.Dataset):
    def __len__(self): return int(sys.argv[1])
    def __getitem__(self, index): return torch.randint(256, (3, 224, 224), dtype=torch.uint8), index % {_CLASS_COUNT}
epsbench.evaluate(build(), torch.utils.data.DataLoader(Images(), 32), eps=0, attack="clean")
# Unlike getrusage, VmHWM excludes the parent's peak.
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 2**20)
"""


def encode_photos(count: int) -> list[bytes]:
    """Return JPEG files of ImageNet's typical size and compression. They repeat after 50."""
    generator, files = np.random.default_rng(0), []
    for _ in range(min(count, 50)):
        image = Image.fromarray(generator.integers(0, 256, (94, 125, 3), dtype=np.uint8)).resize((500, 375))
        image.save(buffer := io.BytesIO(), "jpeg", quality=90)
        files.append(buffer.getvalue())
    return [files[index % len(files)] for index in range(count)]


def write_parquet(photos: list[bytes], path: Path) -> None:
    table = pa.table({"image": photos, "label": np.arange(len(photos)) % _CLASS_COUNT})
    pq.write_table(table, path, use_dictionary=False, write_batch_size=16)


def measure_memory(runner: BenchmarkRunner) -> None:
    peaks: dict[str, list[float]] = {"parquet": [], "DataLoader": []}
    for count in 300, 3000:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "network.py").write_text(_NETWORK)
            write_parquet(encode_photos(count), Path(directory, "data.parquet"))
            command = "run --model network.py:build --dataset data.parquet --image-size 224 --attack clean"
            peaks["parquet"].append(runner.run_command(*command.split(), cwd=directory).peak_gib)
        peaks["DataLoader"].append(float(subprocess.check_output([sys.executable, "-c", _LOADER_SCRIPT, str(count)])))
    for name, (small, large) in peaks.items():
        runner.record_metric(f"Peak memory for ten times the images, {name}", large / small, maximum=1.15, gib=large)


def measure_decoding(runner: BenchmarkRunner, image_count: int) -> None:
    """Compare a whole `evaluate` or `run` call with a loop over a DataLoader, for a model that decoding dominates."""
    variables: dict[str, object] = {}
    exec(_NETWORK, variables)
    model: nn.Module = variables["build"]().eval().to(runner.device)
    transform = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "images")
        photos, parquet_path = encode_photos(image_count), Path(directory, "data.parquet")
        write_parquet(photos, parquet_path)
        for index, content in enumerate(photos):
            (root / f"class{index % _CLASS_COUNT}").mkdir(parents=True, exist_ok=True)
            (root / f"class{index % _CLASS_COUNT}" / f"{index}.jpg").write_bytes(content)
        loader = DataLoader(datasets.ImageFolder(root, transform), 50, num_workers=2, persistent_workers=True)

        @torch.no_grad()
        def run_plain_loop() -> None:
            for images, _ in loader:
                model(images.to(runner.device))

        def run_dataset(path: Path) -> None:
            options = {"image_size": 224, "attack": "clean", "device": str(runner.device), "progress": False}
            epsbench.run(model=model, dataset=path, out=tempfile.mkdtemp(dir=directory), **options)

        run_loader = partial(epsbench.evaluate, model, loader, eps=0, attack="clean", device=str(runner.device))
        runs = {
            "plain": run_plain_loop,
            "an image folder": partial(run_dataset, root),
            "parquet": partial(run_dataset, parquet_path),
            "that DataLoader": run_loader,
        }
        rounds = [{name: runner.time_call(run)[1] for name, run in runs.items()} for _ in range(3)]
    seconds = {name: median(each[name] for each in rounds) for name in runs}
    for name in list(runs)[1:]:
        ratio = seconds[name] / seconds["plain"]
        metric_name = f"The clean pass on {name} with {image_count:,} images, relative to a 2-worker loop"
        runner.record_metric(metric_name, ratio, maximum=1.2, **seconds)


if __name__ == "__main__":
    parts = {
        "memory": measure_memory,
        "decoding": partial(measure_decoding, image_count=2000),
        "decoding-large": partial(measure_decoding, image_count=5000),  # The size of RobustBench's ImageNet subset.
    }
    BenchmarkRunner(__doc__, parts).run_parts()

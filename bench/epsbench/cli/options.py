"""The options that `bench run` and `bench check` share. Values stay strings here; `config.options` parses them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

type Decorator = Callable[[Any], Any]

_repeated_option = partial(click.option, multiple=True)

_STUDY_OPTIONS = [
    _repeated_option("--defense", metavar="A,B|all", help="Defenses to train."),
    _repeated_option(
        "--model",
        metavar="[NAME=]SPEC",
        help="file.py:factory, package.module:factory, FILE.pt2, or ZOO:NAME for timm, hf, torchvision or robustbench.",
    ),
    _repeated_option("--weights", metavar="[NAME=]FILE", help="Weights for --model or --arch."),
    click.option("--weights-key", metavar="KEY", help="The state dict to load from a file that holds several."),
    click.option(
        "--surrogate", metavar="SPEC", help="file.py:factory of a module that supplies the model's gradients."
    ),
    click.option("--mean", metavar="R,G,B", help="The mean of the model's input normalization."),
    click.option("--std", metavar="R,G,B", help="The standard deviation of the model's input normalization."),
    _repeated_option(
        "--attack", metavar="A,B|all", help="Attacks. Clean accuracy is always measured.  [default: race]"
    ),
    click.option(
        "--dataset",
        metavar="NAME|PATH",
        help="A named data set, an image folder, an .npz, an .npy, parquet files or hf:NAME.  [default: digits]",
    ),
    click.option(
        "--data-dir",
        metavar="DIR",
        help="The directory of named data sets.  [default: $EPSBENCH_DATA_DIR or ~/.cache/epsbench]",
    ),
    click.option("--model-dir", metavar="DIR", help="The directory of RobustBench's weights.  [default: models]"),
    click.option("--model-info", metavar="DIR", help="RobustBench's model_info directory, for its published figures."),
    click.option(
        "--image-size",
        metavar="PIXELS",
        help="The model's input size. An image folder is resized and cropped; other data is resized in the model.",
    ),
    click.option(
        "--arch",
        metavar="NAME|SPEC",
        help="The architecture to train, or to load --weights into: a name, timm:NAME or file.py:factory.",
    ),
    click.option("--epochs", metavar="N", help="Epochs to train."),
    click.option("--world-size", metavar="N", help="The number of processes that share each training.  [default: 1]"),
    _repeated_option(
        "--seed", metavar="N,M", help="One seed, or several for a mean and standard deviation.  [default: 0]"
    ),
    _repeated_option(
        "--set", metavar="NAME.KEY=VALUE", help="A setting of a defense, an attack or the recipe, as in pgd.steps=7."
    ),
    click.option("--norm", metavar="linf|l2|l1|l0", help="The threat model's norm.  [default: linf]"),
    _repeated_option("--eps", metavar="8/255", help="The radius, for images in [0, 1].  [default: the data set's]"),
    _repeated_option("--threat", metavar="linf:8/255,l2:0.5", help="Several threats, in place of --norm and --eps."),
    click.option("--train-threat", metavar="linf:8/255", help="Train once under this threat, and evaluate under all."),
    click.option("--n", metavar="N", help="Evaluate only N test images."),
    click.option("--study", metavar="NAME|FILE", help="A whole experiment, built in or from a TOML file."),
    _repeated_option("--plugin", metavar="FILE.py", help="Load the defenses and attacks that a file defines."),
]
_DEVICE_OPTIONS = [
    _repeated_option("--device", metavar="DEVICE,...", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]"),
    click.option(
        "--backend",
        metavar="NAME",
        help="The runtime backend of attacks: auto, reference, folded, cuda-graphs or compile.  [default: auto]",
    ),
    click.option("--workers", metavar="N", help="The number of worker processes.  [default: automatic]"),
]
_WORKSPACE_OPTIONS = [
    click.option("--out", metavar="DIR", help="The workspace directory.  [default: runs]"),
    click.option("--executor", metavar="local|slurm|submitit", help="Where jobs run.  [default: local]"),
    _repeated_option("--slurm", metavar="KEY=VALUE", help="A Slurm option, as in partition=gpu or timeout_min=600."),
    click.option(
        "--time-limit", metavar="4h", help="Stop after this long, with exit status 3. The same command resumes."
    ),
    click.option("--tensorboard", is_flag=True, help="Log each epoch to the workspace's tensorboard/."),
]


def _combine_options(options: list[Decorator]) -> Decorator:
    """Return one decorator that adds all of `options` to a command, in order."""

    def add_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


run_options = _combine_options(_STUDY_OPTIONS + _DEVICE_OPTIONS + _WORKSPACE_OPTIONS)
check_options = _combine_options(_STUDY_OPTIONS + _DEVICE_OPTIONS)
DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)
out_option = click.option("--out", type=DIRECTORY_TYPE, default="runs", show_default=True, help="The workspace.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")


def get_explicit_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that were given on the command line, with lists in place of click's tuples."""
    explicit = {key: value for key, value in options.items() if value not in (None, (), False)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in explicit.items()}

"""The Python API. Its keywords are the options of `bench run`, with underscores."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from epsbench.config.inputs import InMemoryInputs
from epsbench.config.options import RunOptions
from epsbench.config.resolution import resolve_run_config
from epsbench.config.run_config import RunConfig
from epsbench.core.errors import InputError, JobError
from epsbench.core.plugin import Plugin
from epsbench.data.arrays import ArrayDataset
from epsbench.data.example_streams import is_stream_source, open_stream_source
from epsbench.execution.assembly import JobSummary, summarize_plan
from epsbench.execution.runner import execute_run
from epsbench.execution.workspace import Workspace
from epsbench.models.loading.trainable import register_factory
from epsbench.planning.planner import build_plan
from epsbench.reporting.report import require_report_path, write_report
from epsbench.reporting.results import Results, read_example_images
from epsbench.runtime.straight_through import WithSurrogate


@contextmanager
def _use_default_torch_modes() -> Iterator[None]:
    """Suspend the caller's inference mode, which disables gradients, and autocast, which would change the scoring."""
    with torch.inference_mode(False), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def run(*, progress: bool = True, **options: Any) -> Results:
    """Do what `bench run` does: `run(defense="pgd", attack="race", dataset="cifar10", set={"pgd.steps": 7})`.

    `model` may also be an `nn.Module` or a dict of named ones, and `arch` a callable that returns a module. `dataset`
    may be a dict of x_test, y_test, x_train and y_train, or a `Dataset`, a `DataLoader` or a dict of them by split.
    `defense` and `attack` may hold plugin classes. `on_epoch` is called with an `EpochReport` after each epoch.

    Invalid input raises InputError. A failed job does not raise, and is listed in `Results.failures`.
    """
    return run_and_report(options, is_quiet=not progress)


@_use_default_torch_modes()
def run_and_report(options: Mapping[str, Any], *, is_quiet: bool = False, manages_cores: bool = False) -> Results:
    """Implement `run` and `bench run`. Only the command sets `manages_cores`, which `execute_run` describes."""
    config = build_run_config(options)
    directory = Workspace(config.execution.out).directory
    require_report_path(directory)
    results = execute_run(config, is_quiet=is_quiet, manages_cores=manages_cores)
    return replace(results, report=write_report(results, directory, config.title))


@_use_default_torch_modes()
def plan(**options: Any) -> list[JobSummary]:
    """Return the jobs of `run(**options)` and their remaining cost, as `--dry-run` shows them."""
    config = build_run_config(options)
    workspace = Workspace(config.execution.out)
    return summarize_plan(build_plan(config, workspace.list_training_keys()), workspace)


@_use_default_torch_modes()
def evaluate(
    model: nn.Module, images: Any, labels: Any = None, *, eps: Any = None, return_examples: bool = False, **options: Any
) -> Results:
    """Attack `model` on `images` in [0, 1]. The model and the global random generators are left unchanged.

    `images` is an array with `labels`, or a `Dataset` or a `DataLoader` of both. With `return_examples`,
    `Results.get_examples` returns the adversarial images. `options` are the keywords of `run`. Nothing is kept on disk
    unless `out` is given. A failed job raises JobError.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module, not a {type(model).__name__}")
    if options.get("save_examples") and "out" not in options:
        raise InputError("save_examples needs out=, the directory to write them to; return_examples=True needs none")
    if eps is None and not options.get("threat"):
        raise InputError("evaluate needs eps=, or threat= for several norms")
    if is_stream_source(images) != (labels is None):
        raise InputError("pass an array of images with its labels, or a Dataset or a DataLoader without labels")
    is_quiet = not options.pop("progress", False)
    dataset = images if labels is None else {"x_test": images, "y_test": labels}
    options |= {"model": model, "dataset": dataset, "eps": [] if eps is None else eps}
    options["save_examples"] = return_examples or options.get("save_examples", False)
    with nullcontext(options["out"]) if "out" in options else tempfile.TemporaryDirectory() as directory:
        config = build_run_config(options | {"out": Path(directory)})
        results = execute_run(config, is_quiet=is_quiet, inlines_tracebacks=True)
        if results.failures:
            job_title, reason = next(iter(results.failures.items()))
            raise JobError(f"{job_title}: {reason}")
        if return_examples:
            arrays = {path.name: read_example_images(path) for path in results.examples}
            results = replace(results, loaded_examples=arrays, examples=results.examples if "out" in options else [])
    return results


def build_run_config(keywords: Mapping[str, Any]) -> RunConfig:
    """Validate the `keywords` of `run`, and return the configuration that they describe."""
    named_keywords, in_memory = _extract_in_memory_inputs(keywords)
    options = RunOptions.parse(named_keywords)
    command = "" if in_memory else options.format_command()
    return resolve_run_config(options.build_study(), options, command, in_memory)


def _attach_surrogate(model: nn.Module, surrogate: Callable[..., nn.Module]) -> nn.Module:
    """`surrogate` is a module, or a function that makes one from `model`."""
    return WithSurrogate(model, surrogate if isinstance(surrogate, nn.Module) else surrogate(model))


def _extract_in_memory_inputs(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], InMemoryInputs]:
    """Return `keywords` with a name in place of each object that has no file, and those objects."""
    named_keywords, modules, dataset = dict(keywords), keywords.get("model"), None
    if isinstance(modules, nn.Module):
        modules = {"model": modules}
    if isinstance(modules, Mapping):
        if callable(surrogate := keywords.get("surrogate")):
            modules = {name: _attach_surrogate(module, surrogate) for name, module in modules.items()}
            del named_keywords["surrogate"]
        named_keywords["model"] = [f"{name}=live:module" for name in modules]
    else:
        modules = {}
    if is_stream_source(keywords.get("dataset")):
        image_limit = RunOptions.parse({"n": keywords.get("n")}).n
        dataset = open_stream_source("stream", keywords["dataset"], image_limit)
    elif isinstance(keywords.get("dataset"), Mapping):
        dataset = ArrayDataset("tensors", keywords["dataset"])
    if dataset:
        named_keywords["dataset"] = dataset.name
    classes: list[type[Plugin]] = []
    for kind in {"defense", "attack"} & keywords.keys():
        items = keywords[kind] if isinstance(keywords[kind], list | tuple) else [keywords[kind]]
        classes += [item for item in items if isinstance(item, type) and issubclass(item, Plugin)]
        named_keywords[kind] = [item.name if item in classes else item for item in items]
    if has_factory := callable(keywords.get("arch")):
        named_keywords["arch"] = register_factory(keywords["arch"])
    on_epoch = named_keywords.pop("on_epoch", None)
    if on_epoch is not None and not callable(on_epoch):
        raise InputError(f"on_epoch must be callable, not a {type(on_epoch).__name__}")
    return named_keywords, InMemoryInputs(modules, dataset, classes, has_factory, on_epoch)

"""The options of `bench run`, which are also the keywords of `epsbench.run`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from epsbench.config.model_options import ModelOptions
from epsbench.config.study import AttackSpec, DefenseSpec, OneOrMany, Study, ThreatSpec
from epsbench.config.study_files import flatten_dict, load_study
from epsbench.core.errors import InputError
from epsbench.core.settings import CommaList, Count, Positive, Settings
from epsbench.core.threats import Norm, Radius
from epsbench.models.loading.spec import ModelSpec
from epsbench.runtime.backends.base import BackendOption

MACHINE_SPECIFIC_OPTIONS = frozenset({"data_dir", "model_dir", "model_info"})
"""Directories that differ between machines, and so are stored in no record or baseline."""

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_REPEATED_OPTIONS = ("model", "weights", "plugin", "set")
"""Their values may contain commas, so a command repeats the option for each value."""


def _split_commas(value: Any) -> list[str]:
    """Return the items of `value`, which is a comma-separated string or a list of such strings."""
    items = value if isinstance(value, list | tuple) else [value]
    return [part.strip() for item in items for part in str(item).split(",") if part.strip()]


def _parse_assignments(value: Any) -> dict[str, Any]:
    """Convert a nested dict, or one or more KEY=VALUE strings, to a flat dict."""
    if isinstance(value, dict):
        return flatten_dict(value)
    assignments = {}
    for item in [value] if isinstance(value, str) else value:
        key, equals_sign, text = map(str.strip, str(item).partition("="))
        if not equals_sign:
            raise ValueError(f"{key!r} has no value; write NAME.SETTING=VALUE")
        assignments[key] = None if text.lower() == "none" else text
    return assignments


def _parse_duration(value: Any) -> Any:
    """Convert a string with a unit suffix to seconds. pydantic validates any other `value`."""
    if not isinstance(value, str) or value[-1:] not in _SECONDS_PER_UNIT:
        return value
    try:
        return float(value[:-1]) * _SECONDS_PER_UNIT[value[-1]]
    except ValueError:
        raise ValueError(f"{value!r} is not a duration such as 90s, 30m or 4h") from None


CommaSeparated = BeforeValidator(_split_commas)
StringOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Assignments = Annotated[dict[str, Any], BeforeValidator(_parse_assignments)]


class ExecutionOptions(Settings):
    """The options that decide where and how a run executes. Only a forced `backend` is part of a cache key."""

    out: Path = Path("runs")
    device: Annotated[list[str], CommaSeparated] = ["auto"]
    backend: BackendOption = "auto"
    workers: Count | None = None
    executor: Literal["local", "slurm", "submitit"] = "local"
    slurm: Assignments = {}
    time_limit: Annotated[Positive, BeforeValidator(_parse_duration)] | None = None
    save_examples: bool = False
    tensorboard: bool = False

    @property
    def slurm_parameters(self) -> dict[str, Any]:
        """`slurm` with submitit's spelling of keys such as cpus-per-task, and with digits converted to integers."""
        return {
            key.replace("-", "_"): int(value) if str(value).isdecimal() else value for key, value in self.slurm.items()
        }

    @property
    def has_slurm_gpu_request(self) -> bool:
        """Whether `slurm` allocates a GPU."""
        parameters = self.slurm_parameters
        has_gpu_count = bool(parameters.get("gpus_per_node") or parameters.get("gpus_per_task"))
        return has_gpu_count or "gpu" in str(parameters.get("gres"))


class RunOptions(ExecutionOptions):
    """All options. Those that it adds to `ExecutionOptions` override the fields of a `Study`."""

    study: StringOrPath | None = None
    defense: Annotated[list[str], CommaSeparated] = []
    model: Annotated[list[StringOrPath], OneOrMany] = []
    weights: Annotated[list[StringOrPath], OneOrMany] = []
    weights_key: str | None = None
    surrogate: str | None = None
    mean: Annotated[list[Any], CommaList] | None = None
    std: Annotated[list[Any], CommaList] | None = None
    attack: Annotated[list[str], CommaSeparated] = []
    dataset: StringOrPath | None = None
    data_dir: Path | None = None
    model_dir: Path | None = None
    model_info: Path | None = None
    image_size: Count | None = None
    arch: str | None = None
    epochs: Count | None = None
    world_size: Count | None = None
    seed: Annotated[list[int], CommaSeparated] = []
    set: Assignments = {}
    norm: Norm | None = None
    eps: Annotated[list[Radius], CommaSeparated] = []
    threat: Annotated[list[str], CommaSeparated] = []
    train_threat: str | None = None
    n: Count | None = None
    plugin: Annotated[list[Path], OneOrMany] = []

    @property
    def has_study_options(self) -> bool:
        """Whether any explicit option describes the experiment, rather than the machine that runs it."""
        return bool(self.model_fields_set - ExecutionOptions.model_fields.keys() - MACHINE_SPECIFIC_OPTIONS)

    def build_study(self, default: Study | None = None) -> Study:
        """Return the study that the option `study` names, or else `default`, with the explicit options applied."""
        base = load_study(self.study) if self.study else default or Study()
        recipe_keys, model_keys = ["arch", "epochs", "world_size"], ["mean", "std", "weights_key"]
        if (self.defense or base.defenses) and not (self.model or self.weights or base.models):
            recipe_keys, model_keys = recipe_keys + model_keys, []
        recipe_options = {f"recipe.{key}": getattr(self, key) for key in recipe_keys}
        overrides = {
            "defenses": _select_specs(base.defenses, self.defense),
            "attacks": _select_specs(base.attacks, self.attack),
            "models": self._build_model_specs(base, [*model_keys, "surrogate"]),
            "threats": self._build_threat_specs(base),
            "seeds": self.seed,
            "plugins": list({path.resolve(): path for path in [*base.plugins, *self.plugin]}.values()),
            "set": base.set | {key: value for key, value in recipe_options.items() if value} | self.set,
            **{
                key: getattr(self, key)
                for key in ("dataset", "data_dir", "model_dir", "model_info", "image_size", "n", "train_threat")
            },
        }
        base_fields = {key: getattr(base, key) for key in base.model_fields_set}
        return Study.parse(base_fields | {key: value for key, value in overrides.items() if value})

    def format_command(self) -> str:
        """Return a command that produces the same results on any machine that supports its `backend`."""
        words = ["bench", "run"]
        excluded = {*ExecutionOptions.model_fields, *MACHINE_SPECIFIC_OPTIONS} - {"backend"}
        for key, value in self.model_dump(mode="json", exclude_defaults=True, exclude=excluded).items():
            if isinstance(value, dict):
                value = [f"{name}={_join_commas(item)}" for name, item in value.items()]
            for item in value if key in _REPEATED_OPTIONS else [_join_commas(value)]:
                words += [f"--{key.replace('_', '-')}", item]
        return shlex.join(words)

    def _build_threat_specs(self, base: Study) -> Sequence[ThreatSpec | str]:
        """Return the threats that `threat`, or `norm` and `eps`, select. The result is empty if none is given."""
        if self.threat and (self.norm or self.eps):
            raise InputError("--threat replaces --norm and --eps; write each threat as NORM:EPS")
        if self.threat:
            return self.threat
        norm = self.norm or base.threats[0].norm
        if self.eps or not self.norm:
            return [ThreatSpec(norm=norm, eps=eps) for eps in self.eps]
        return [threat for threat in base.threats if threat.norm == norm] or [ThreatSpec(norm=norm)]

    def _build_model_specs(self, base: Study, shared_keys: list[str]) -> list[ModelSpec]:
        shared_fields = {key: getattr(self, key) for key in shared_keys if getattr(self, key)}
        is_arch_trained = bool(self.defense or (base.defenses and base.models))
        model_options = ModelOptions(self.model, self.weights, self.arch, is_arch_trained, shared_fields)
        return model_options.build_specs(base.models)


def _select_specs[S: (AttackSpec, DefenseSpec)](specs: list[S], names: list[str]) -> list[S | str]:
    """Replace each of `names` with the `specs` that have it as their name or label, if there are any."""
    selected: list[S | str] = []
    for name in names:
        selected += [spec for spec in specs if name in (spec.name, getattr(spec, "label", None))] or [name]
    return selected


def _join_commas(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)

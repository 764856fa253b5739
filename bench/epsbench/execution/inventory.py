"""Builds the tables of `bench workspace`: the models and the disk usage of a workspace."""

from collections import Counter

from epsbench.core.records import Evaluation, Training
from epsbench.execution.workspace import Workspace
from epsbench.reporting.table_format import Table

_FILE_PATTERNS = {
    "finished weights": "trainings/*/weights.safetensors",
    "checkpoints of unfinished trainings": "trainings/*/checkpoint.pt",
    "evaluation shards": "shards/*.json",
    "adversarial examples": "*/*.np[yz]",
    "records": "records/*.json",
}


def build_inventory_tables(workspace: Workspace) -> list[Table]:
    records = workspace.list_records()
    evaluation_counts = Counter((record.model, record.seed) for record in records if isinstance(record, Evaluation))
    evaluation_counts.update({(record.model, record.seed): 0 for record in records if isinstance(record, Training)})
    model_table = Table("Models", ["model", "seed", "scale", "evaluations", "weights"], text_columns=(0, 2, 4))
    for (model, seed), count in sorted(evaluation_counts.items(), key=lambda item: (item[0][0].name, item[0][1])):
        weights = (
            workspace.get_weights_path(model.training) if model.training else f"SHA-256 {model.weights_sha256[:12]}"
        )
        model_table.rows.append([model.name, str(seed), model.scale, str(count), str(weights)])
    disk_table = Table("Disk", ["contents", "files", "MB"])
    for contents, pattern in _FILE_PATTERNS.items():
        sizes = [path.stat().st_size for path in workspace.directory.glob(pattern)]
        disk_table.rows.append([contents, str(len(sizes)), f"{sum(sizes) / 1e6:,.1f}"])
    return [model_table, disk_table]

"""A sweep's rows as a table for a spreadsheet."""

from __future__ import annotations

from pathlib import Path

import msgspec

from packcall._arguments import StrPath
from packcall._files import TABLE, Output, check_outputs, csv_writer
from packcall.results._benchmark import Failure, Row
from packcall.results._sweep import RowName, Sweep, name_rows
from packcall.runtime._measure._timing import Latency

_COLUMNS = [
    *("cell", "model", "on", "board", "target", "threads", "status"),
    *(f"{name}_ms" for name in Latency.__struct_fields__),
    *("runs", "load_ms", "first_run_ms", "peak_rss_mb", "engine", "machine", "started"),
    *("sha256", "warnings", "error_type", "error", "settings", "tag", "fps", "late"),
    *("size_bytes", "metric", "accuracy", "accuracy_low", "accuracy_high", "pareto", "recipe"),
]


def write_csv(rows: Sweep, path: StrPath, force: bool) -> None:
    check_outputs([Output("--csv", Path(path), TABLE)], tuple, force)
    ranked = {
        each.row: {
            "metric": ranking.metric,
            "accuracy": each.accuracy,
            **dict(zip(("accuracy_low", "accuracy_high"), each.interval or ())),
            "pareto": int(each.pareto),
            "recipe": each.recipe,
        }
        for ranking in (rows.choice.rankings if rows.choice is not None else ())
        for each in ranking.candidates
        if ranking.metric
    }
    with csv_writer(path, _COLUMNS) as write:
        for position, (row, name) in enumerate(zip(rows, name_rows(rows))):
            fields = {**_fields(row, name), **ranked.get(position, {})}
            write([fields.get(column) for column in _COLUMNS])


def _fields(row: Row, name: RowName) -> dict[str, object]:
    fields: dict[str, object] = {
        **name._asdict(),
        "settings": name.settings_text,
        "cell": row.cell and row.cell.id,
        "sha256": row.model.sha256,
        "size_bytes": row.model.size_bytes,
    }
    if isinstance(row, Failure):
        cause = {"error_type": row.error.type, "error": " ".join(row.error.message.splitlines())}
        return {**fields, "status": "failed", **cause}
    return {
        **fields,
        "status": "ok",
        **{f"{key}_ms": ms for key, ms in msgspec.structs.asdict(row.latency_ms).items()},
        "runs": row.runs,
        "tag": row.tag,
        "fps": row.sustained and row.sustained.fps,
        "late": row.sustained and row.sustained.late + row.sustained.unserved,
        "load_ms": row.load_ms,
        "first_run_ms": row.first_run_ms,
        "peak_rss_mb": row.peak_rss_mb,
        "engine": row.engine,
        "machine": row.board.machine,
        "started": row.started,
        "warnings": " ".join(row.warnings),
    }

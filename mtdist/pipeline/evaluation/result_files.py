"""The tables and plots that `mtdist evaluate --out` writes."""

from typing import Any

import numpy as np
import pandas as pd

from mtdist.evaluation.froc_data import ANY_SIZE, FrocData
from mtdist.pipeline.evaluation.patients import compute_patient_curves


def build_result_files(
    summary: dict[str, Any],
    summaries: list[dict[str, Any]],
    datasets: list[FrocData],
    bands: pd.DataFrame,
    patient_tables: list[pd.DataFrame],
) -> dict[str, Any]:
    """Return the `files` argument of `save_results`. The lists have one item per detector."""
    from mtdist.report import plots  # Matplotlib is slow to import

    names = [result["name"] for result in summaries]

    def stack_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
        pairs = zip(names, tables, strict=True)
        return pd.concat([table.assign(findings=name) for name, table in pairs])

    scores = {}
    for name, data in zip(names, datasets, strict=True):
        best = data.units["polyp", ANY_SIZE]["score"].to_numpy()
        scores[f"Score, {name}" if len(names) > 1 else "Score"] = {
            "false marks": data.false_marks["score"].to_numpy(),
            "polyps' best marks": best[best > -np.inf],
        }
    patient_curves = stack_tables([compute_patient_curves(table) for table in patient_tables])
    files = {
        "froc.json": summary,
        "froc_estimates.csv": summary["estimates"],
        "froc_curves.csv": stack_tables([result["froc"] for result in summaries]),
        "froc_bands.csv": bands.drop(columns=["measure", "at", "p"]),
        "missed_lesions.csv": stack_tables([result["missed"] for result in summaries]),
        "worst_false_marks.csv": stack_tables(
            [result["worst_false_marks"] for result in summaries]
        ),
        "patient_results.csv": stack_tables(patient_tables).drop(
            columns=["patient", "is_adequate"]
        ),
        "patient_roc.csv": patient_curves,
        "froc": plots.plot_froc(bands),
        "froc_scores": plots.histogram_figure(scores),
        "patient_roc": plots.plot_patient_roc(patient_curves),
    }
    if summary["subgroups"]:
        files["subgroups.csv"] = pd.concat(
            group["estimates"].assign(column=group["column"], subgroup=group["value"])
            for group in summary["subgroups"]
        )
    return files

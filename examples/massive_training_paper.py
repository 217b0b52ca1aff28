"""Tables 1 to 3 and Figures 3 to 9 of Xu and Suzuki (2011), in form, on any labelled cohort.

    python massive_training_paper.py [COHORT TRUTH SCANS] [--out DIR] [--scheduler ADDRESS]

With no cohort it uses small phantoms and few patches, which shows the form and nothing more.
Scores are cross-validated by patient, where the paper had one training set and one test set.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning

import mtdist
from mtdist.colon import CubeSpec
from mtdist.evaluation import froc, roc_curve
from mtdist.massive import make_recipe
from mtdist.massive.settings import with_settings
from mtdist.pipeline.cohort_cubes import CohortCubes
from mtdist.pipeline.labelled import label_cohort
from mtdist.report.plots import histogram_figure, new_figure, save_figure

# The paper's "σ" behaves as libsvm's γ = 1 / 2σ².
SIGMAS = [round((2 * gamma) ** -0.5, 2) for gamma in (0.1, 0.35, 0.7, 1, 5, 10)]
# Its tanh kernels would saturate, unless their "a" multiplies the mean over a patch's 171 voxels.
SLOPES = [round(a / 171, 4) for a in (1, 2, 3)]
COVARIANCES = ["matern", "neural_network", "rational_quadratic", "gaussian"]
GRID = [
    {"kernel": "linear"},
    {"kernel": "polynomial", "degree": [2, 4, 6, 8, 10]},
    {"kernel": "gaussian", "sigma": SIGMAS},
    {"kernel": "tanh", "a": SLOPES, "b": 0},
    {"kernel": "tanh", "a": SLOPES[-1], "b": 1},
    {"method": "gpr", "covariance": [*COVARIANCES, "gaussian_linear"]},
    {"method": "ann", "n_hidden": [10, 20, 25, 30, 40, 50]},
    {"method": "gpr", "covariance": COVARIANCES, "noise": 0},
]
CHOSEN = {
    "MTSVR": "svr kernel=gaussian sigma=1.2",
    "MTGPR": "gpr covariance=matern",
    "MTANN": "ann n_hidden=25",
}
SMALL = {"polyps": 5, "non_polyps": 5, "train_step": 6, "score_step": 3, "folds": 2}
AREAS = ["auc", "az", "false_positives_removed"]


def write_tables(sweep, scores, out):
    """Write Tables 1 to 3. `sweep` has each point at its method's sigma_w."""
    table = sweep[AREAS].to_dataframe()[AREAS]
    noiseless = (sweep["noise"] == 0).to_numpy()
    first = table.assign(
        training_mse=sweep["training_mse"].mean("fold"), converged=sweep["converged"].all("fold")
    )
    roc = mtdist.roc(scores, "label", list(CHOSEN), group="patient_id", resamples=500)
    second = pd.DataFrame(roc.attrs["summary"]["comparisons"]).set_index(["first", "second"])
    noisy = [f"gpr covariance={name}" for name in COVARIANCES]
    third = {"noisy": table.loc[noisy], "noiseless": table[noiseless].set_axis(noisy)}
    for name, content in {
        "table1_models": first[~noiseless],
        "table2_comparisons": second[["auc_difference", "delong_p", "az_bootstrap_p"]],
        "table3_noise": pd.concat(third, axis=1),
    }.items():
        print(f"\n{name}\n{content.to_string(float_format='{:.4f}'.format)}")
        content.to_csv(out / f"{name}.csv")


def plot_curves(sweep, scores, out):
    is_polyp = scores["label"] == 1
    # Polyps that never reached massive training count as missed.
    lost = np.full(sweep.attrs["lesions"] - is_polyp.sum(), -np.inf)
    (fig5, (roc,)), (fig8, (free,)), (fig9, (width,)) = (new_figure() for _ in range(3))
    for name, point in CHOSEN.items():
        polyps, others = scores.loc[is_polyp, name], scores.loc[~is_polyp, name]
        curve = roc_curve(is_polyp, scores[name])
        roc.plot(np.r_[0, curve["fpf"]], np.r_[0, curve["tpf"]], label=name)
        curve = froc(np.r_[polyps, lost], others, sweep.attrs["scans"])
        free.plot(curve["false_marks_per_scan"], curve["sensitivity"], label=name)
        width.plot(sweep["sigma_w"], sweep["false_positives_removed"].loc[point], "o-", label=name)
        if number := {"MTSVR": 6, "MTGPR": 7}.get(name):
            classes = {"polyps": polyps.to_numpy(), "non-polyps": others.to_numpy()}
            save_figure(
                histogram_figure({f"{name} score": classes}), out / f"figure{number}_scores"
            )
    roc.set(xlabel="False-positive fraction", ylabel="True-positive fraction")
    free.set(xlabel="False marks per scan", ylabel="Sensitivity", ylim=(0, 1.01))
    width.set(xlabel="σw (voxels)", ylabel="False positives removed with no polyp lost")
    for figure, name in ((fig5, "5_roc"), (fig8, "8_froc"), (fig9, "9_sigma_w")):
        figure.axes[0].legend(frameon=False)
        save_figure(figure, out / f"figure{name}")


def plot_output_volumes(labeled, settings, size, out):
    """Train on half of the patients, and plot the central output slices of both halves."""
    table = labeled.table
    with_polyps = table.loc[table["label"] == 1, "patient_id"].unique()
    halves = table["patient_id"].isin(with_polyps[::2])
    cubes = CohortCubes.of(labeled).seen_as(CubeSpec(size, aligned=False))

    def sample_cubes(rows, count):
        sample = rows.sample(frac=1, random_state=0).groupby("label").head(count)
        sample = sample.sort_values("label", ascending=False, kind="stable")
        return np.asarray(cubes[sample.index, :])[:, 0], sample["label"].to_numpy()

    models = {}
    for name in CHOSEN:
        method = name[2:].lower()
        classifier = with_settings(make_recipe(method, "paper"), settings).views[0].classifier
        models[name] = classifier.fit(*sample_cubes(table[halves], 10))
    squares = ((np.indices((size - 6,) * 2) - (size - 6) // 2) ** 2).sum(axis=0)
    for name, rows in (("3_training", table[halves]), ("4_testing", table[~halves])):
        shown, labels = sample_cubes(rows, 5)
        slab = shown[:, size // 2 - 3 : size // 2 + 4]  # all that the central slice needs
        images = {"CT": slab[:, 3, 3:-3, 3:-3]}
        images["Teaching"] = labels[:, None, None] * np.exp(-squares / (2 * 4.5**2))
        images |= {key: model.output_volumes(slab)[:, 0] for key, model in models.items()}
        figure = Figure((1.1 * len(shown) + 0.3, 1.1 * len(images) + 0.3), layout="constrained")
        panels = figure.subplots(len(images), len(shown), subplot_kw={"xticks": [], "yticks": []})
        for row, (title, slices) in zip(panels, images.items(), strict=True):
            row[0].set_ylabel(title)
            for panel, image in zip(row, slices, strict=True):
                panel.imshow(image, cmap="gray", vmin=0, vmax=1)
        for panel, label in zip(panels[0], labels, strict=True):
            panel.set_title("polyp" if label else "non-polyp", fontsize=9)
        save_figure(figure, out / f"figure{name}_outputs")


def run_experiment(inputs, settings, size, out, client):
    sweep = mtdist.sweep(
        *inputs, out / "sweep", grid=GRID, preset="paper", settings=settings, client=client
    )
    method_width = sweep["method"].copy(data=np.where(sweep["method"] == "gpr", 2.7, 3.3))
    at_method_width = sweep.sel(sigma_w=method_width)
    scores = pd.DataFrame(
        {name: at_method_width["score"].loc[point] for name, point in CHOSEN.items()}
    )
    scores = scores.assign(label=sweep["label"], patient_id=sweep["patient_id"])
    write_tables(at_method_width, scores, out)
    plot_curves(sweep, scores, out)
    plot_output_volumes(label_cohort(*inputs), {"train_step": 3} if settings else {}, size, out)
    print(f"\nTables and figures are in {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("inputs", nargs="*", metavar="COHORT TRUTH SCANS")
    parser.add_argument("--out", type=Path, default=Path("massive-training-paper"))
    parser.add_argument("--scheduler")
    arguments = parser.parse_args()
    if len(arguments.inputs) not in (0, 3):
        parser.error("give a cohort, its truth and its scan list, or none of them")
    warnings.simplefilter("ignore", ConvergenceWarning)  # Table 1 has a column for it
    with (
        mtdist.Cluster(scheduler=arguments.scheduler) as cluster,
        tempfile.TemporaryDirectory() as name,
    ):
        if arguments.inputs:
            run_experiment(arguments.inputs, {}, 63, arguments.out, cluster)
        else:
            scans, cohort = Path(name, "scans"), Path(name, "cohort")
            mtdist.simulate_phantoms(scans, 6, size="tiny", positions=["supine"])
            mtdist.ingest(scans, cohort, manifest=scans / "manifest.csv")
            mtdist.detect(cohort)
            inputs = cohort, scans / "truth.csv", scans / "scans.csv"
            run_experiment(inputs, SMALL, 39, arguments.out, None)

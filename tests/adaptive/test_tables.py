import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from mtdist import (
    CaseAdaptiveClassifier,
    CaseLibrary,
    InputError,
    adapt_experiment,
    adapt_predict,
    add_to_library,
    build_library,
    open_library,
    remove_from_library,
)
from mtdist.adaptive.experiment import split_cases
from mtdist.cli import app
from mtdist.pipeline.adaptation.experiment import tabulate_runs
from tests.adaptive.reference import make_curved_cases

CLINIC = b"""patient_id,visit_id,age,shape,finding
007,1,50,round,benign
007,2,?,Oval,benign
8,3,70,,malignant
9,4,90,oval,malignant
"""


def make_curved_table(count, seed):
    features, labels = make_curved_cases(count, seed)
    patients = [f"{seed}-{row // 2}" for row in range(count)]
    return pd.DataFrame(features, columns=list("abc")).assign(y=labels, patient_id=patients)


def test_build_library_skips_only_id_columns(tmp_path):
    table = b"StudyID,seriesuid,Visit Id,fluid,lipid,y\n1,2,3,4,5,0\n2,3,4,5,6,1\n"
    assert build_library(tmp_path, table, "y")["feature"].tolist() == ["fluid", "lipid"]


def test_build_library_imputes_and_encodes_categories(tmp_path, caplog):
    summary = build_library(tmp_path, CLINIC, "finding")
    assert summary["feature"].tolist() == ["age", "shape=oval", "shape=round"]
    add_to_library(tmp_path, b"Shape;Age;Finding;Patient ID\nstar;40,5;Benign;10\n;;benign;11\n")
    cases = open_library(tmp_path).load()
    expected = [[50, 0, 1], [70, 1, 0], [70, 1, 0], [90, 1, 0], [40.5, 0, 0], [70, 1, 0]]
    assert cases.features.tolist() == expected
    assert cases.labels.tolist() == [0, 0, 1, 1, 0, 0]
    assert cases.groups.tolist() == ["007", "007", "8", "9", "10", "11"]
    for message in ("'visit_id'", "'age' is missing in 1 rows; imputed 70", "such as 'star'"):
        assert message in caplog.text
    with pytest.raises(InputError, match="already has the case"):
        add_to_library(tmp_path, CLINIC)
    with pytest.raises(InputError, match="row 2: column 'finding' is neither"):
        add_to_library(tmp_path, CLINIC.replace(b"benign", b"benin", 1))
    for function in (add_to_library, lambda library, table: adapt_predict(table, library)):
        with pytest.raises(
            InputError, match="row 2: patient '7' is a near duplicate of the library's '007'"
        ):
            function(tmp_path, CLINIC.replace(b"007", b"7"))
    typed = adapt_predict(
        "age,shape\n50,round\n50, ＲＯＵＮＤ\n".encode(), tmp_path, new_patients=True
    )
    assert typed["similar_1_distance"].tolist() == [0, 0]
    with pytest.raises(InputError, match="no column 'shape'"):
        adapt_predict(b"age\n40\n", tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "roles", "message"),
    [
        (b"70", b"7o", {}, "row 4: column 'age' is '7o', not a number"),
        (b"70", b"inf", {}, "row 4: column 'age' is infinite"),
        (b",malignant\n9", b",\n9", {}, "row 4: column 'finding' is empty"),
        (b"\n8,", b"\n,", {}, "row 4: column 'patient_id' is empty"),
        (b"round,benign", b"round,cyst", {}, "`positive` and `negative`"),
        (b"malignant", b"benign", {}, "only one class"),
        (
            b"",
            b"",
            {"case": "patient_id", "group": "visit_id"},
            "row 3: the case id is a duplicate",
        ),
        (b"", b"", {"ignore": ["weight"]}, "no column 'weight'"),
        (b"", b"", {"features": ["finding"]}, "cannot also be in `features`"),
    ],
)
def test_build_library_rejects_invalid_table_without_writing(old, new, roles, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build_library(tmp_path / "library", CLINIC.replace(old, new), "finding", **roles)
    assert not (tmp_path / "library").exists()


def test_adapt_predict_command_matches_estimator(tmp_path, monkeypatch):
    known, train, new = (
        make_curved_table(400, 0),
        make_curved_table(80, 1),
        make_curved_table(30, 2),
    )
    new.loc[0, ["a", "b", "c", "patient_id"]] = known.loc[0, ["a", "b", "c", "patient_id"]]
    known["case_id"] = [f"=c{row}" for row in range(400)]
    train["case_id"] = range(80)
    for name, table in {"a": known[:300], "b": known[300:], "train": train, "new": new}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)

    monkeypatch.chdir(tmp_path)

    def run_command(line):
        return CliRunner().invoke(app, line, catch_exceptions=False)

    run_command("library build lib a.csv --label y")
    run_command("library add lib b.csv")
    run_command("library remove lib --patient 0-199")
    assert json.loads(run_command("library show lib --json").stdout)["cases"] == 398
    printed = run_command("adapt predict new.csv --library lib --train train.csv --k 40").stdout
    result = pd.read_csv(io.StringIO(printed))

    known, names = known[:398], ["a", "b", "c"]
    model = CaseAdaptiveClassifier(40, alpha="cv")
    library = CaseLibrary(known[names], known["y"], known["patient_id"])
    model.fit(train[names], train["y"], library, train["patient_id"])
    expected = model.adapt(new[names], new["patient_id"])
    np.testing.assert_allclose(result["score"], expected.scores, rtol=1e-8)
    assert result["similar_2_id"].tolist() == [f"'=c{row}" for row in expected.indices[:, 1]]
    assert result["similar_1_distance"][0] > 0
    with pytest.raises(InputError, match="is an input"):
        run_command("adapt predict new.csv --library lib --out new.csv")


@pytest.mark.parametrize("id_column", ["patient_id", "Subject ID", "MRN", "case_id"])
def test_adapt_predict_requires_the_id_column_of_the_library(id_column, tmp_path):
    known = make_curved_table(40, 0).drop(columns="patient_id").assign(**{id_column: range(40)})
    assert build_library(tmp_path, known, "y")["feature"].tolist() == ["a", "b", "c"]
    anonymous = known[:3].drop(columns=id_column)
    with pytest.raises(InputError, match=f"no column '{id_column}'.*`new_patients`"):
        adapt_predict(anonymous, tmp_path, alpha=1)
    identified = adapt_predict(known[:3], tmp_path, alpha=1)
    assert (identified["similar_1_distance"] > 0).all() and identified["in_training"].all()
    declared = adapt_predict(anonymous, tmp_path, alpha=1, new_patients=True)
    assert (declared["similar_1_distance"] == 0).all() and not declared["in_training"].any()


def test_adapt_predict_lists_imputed_features_and_unknown_categories(tmp_path):
    build_library(tmp_path, CLINIC, "finding")
    queries = b"patient_id,age,shape\na,50,round\nb,,star\nc,NA,\n"
    result = adapt_predict(queries, tmp_path, alpha=1)
    assert result["imputed_features"].tolist() == ["", "age", "age;shape"]
    assert result["unknown_categories"].tolist() == ["", "shape", ""]
    with pytest.raises(InputError, match="`out` must be outside the library"):
        adapt_predict(queries, tmp_path, out=tmp_path / "zarr.json")


@pytest.mark.parametrize(("patients", "category"), [(["007"], b"round"), (["8", "9"], b"oval")])
def test_remove_from_library_redacts_categories_of_removed_cases(patients, category, tmp_path):
    build_library(
        tmp_path, CLINIC.replace(b"Oval", b"round").replace(b"70,,", b"70,oval,"), "finding"
    )
    assert category in (tmp_path / "zarr.json").read_bytes()
    remove_from_library(tmp_path, patients)
    assert category not in (tmp_path / "zarr.json").read_bytes()
    add_to_library(tmp_path, b"patient_id,age,shape,finding\nx,1,,benign\ny,2,,malignant\n")
    assert len(np.unique(open_library(tmp_path).column("features")[:, 1:], axis=0)) == 1


def test_adapt_predict_excludes_each_row_of_library_table(tmp_path):
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(400, 3)), columns=list("abc")).assign(y=[0, 1] * 200)
    build_library(tmp_path, noise, "y")
    result = adapt_predict(noise, tmp_path, k=2, alpha=0.01)
    assert (result["similar_1_distance"] > 0).all()
    assert roc_auc_score(noise["y"], result["score"]) < 0.6


def test_split_cases_matches_paper_sizes_and_separates_patients():
    positive = np.arange(1006) < 360
    parts = split_cases(positive, None, 0)
    counts = pd.crosstab(parts, positive).T.to_dict("list")
    assert counts == {"library": [446, 210], "test": [100, 75], "train": [100, 75]}
    assert (split_cases(positive, None, 0, library_negatives=400) == "unused").sum() == 46
    groups = np.random.default_rng(0).integers(0, 400, 1006).astype(str).astype(object)
    assert pd.Series(split_cases(positive, groups, 1)).groupby(groups).nunique().max() == 1
    with pytest.raises(InputError, match="the test set has fewer than 2"):
        split_cases(positive, None, 0, positives=400)


def test_adapt_experiment_matches_estimator_on_any_executor(client):
    table = make_curved_table(700, 0)
    settings = {"ks": [10, 100, 5000], "positives": 30, "negatives": 30, "resamples": 200}
    result = adapt_experiment(table, "y", **settings)
    runs = tabulate_runs(result)
    train, test, known = (table[result["part"].values == p] for p in ("train", "test", "library"))
    names = ["a", "b", "c"]
    library = CaseLibrary(known[names], known["y"])
    assert runs["k"].max() == len(known)
    for run in runs.query("sweep == 'k' and k == 10").itertuples():
        model = CaseAdaptiveClassifier(10, run.method, "cv", "cv")
        model.fit(train[names], train["y"], library, train["patient_id"])
        scores = model.decision_function(test[names])
        np.testing.assert_allclose(result["score"][:, run.Index], scores, atol=1e-9)
        assert run.auc == pytest.approx(roc_auc_score(test["y"], scores))
    both = pd.concat([train, known])
    pooled_model = LogisticRegression(tol=1e-10).fit(
        both[names], both["y"], np.full(len(both), 1e9)
    )
    np.testing.assert_allclose(
        result["score"][:, 1], pooled_model.decision_function(test[names]), atol=1e-4
    )
    adapted = runs.query("sweep == 'k' and method == 'uniform' and k == 100").iloc[0]
    assert adapted["auc_low"] < adapted["auc"] < adapted["auc_high"]
    assert max(adapted["auc_p_lr"], adapted["auc_p_lr_all"], adapted["az_p_lr"]) < 0.05
    assert runs["auc_p_lr"][0] == runs["auc_p_lr_all"][1] == 1

    sharded = adapt_experiment(table, "y", client=client, **settings)
    pd.testing.assert_frame_equal(
        tabulate_runs(sharded).drop(columns="seconds"), runs.drop(columns="seconds")
    )


def test_adapt_experiment_repeats_splits_with_consecutive_seeds(tmp_path):
    table = make_curved_table(200, 0)
    settings = {"ks": [20], "priors": ["uniform"], "resamples": 0}
    result = adapt_experiment(table, "y", splits=3, data_name="$5 cases", out=tmp_path, **settings)
    expected = [adapt_experiment(table, "y", seed=seed, **settings)["auc"] for seed in range(3)]
    np.testing.assert_allclose(result["split_auc"], expected)
    np.testing.assert_allclose(result["split_auc_mean"], np.mean(expected, axis=0))
    assert ["$5 cases" in path.read_text() for path in tmp_path.glob("*.svg")] == [True] * 3


def test_build_library_limits_encoded_feature_count(tmp_path):
    table = pd.DataFrame({f"f{i}": [f"category {j}" for j in range(100)] for i in range(21)})
    with pytest.raises(InputError, match=r"2,100 features.*at most 2,000"):
        build_library(tmp_path, table.assign(y=[0, 1] * 50), "y")


def test_adapt_experiment_command_reads_real_categorical_table(data, tmp_path, mtdist):
    options = "--label pathology --positive MALIGNANT --negative BENIGN --k 20 --prior uniform"
    options += " --negative BENIGN_WITHOUT_CALLBACK --bootstrap 50 --json"
    table = data / "tables/calc_case_description_train_set.csv"
    features = ["--feature", "calc type", "--feature", "calc distribution"]
    process = mtdist("adapt", "experiment", table, *options.split(), *features, "--out", tmp_path)
    assert "'calc distribution' is missing in 376 rows" in process.stderr
    assert json.loads(process.stdout)["runs"][0]["auc"] > 0.6
    split = pd.read_csv(tmp_path / "split.csv")
    assert len(split) == 1546 and split.groupby("patient_id")["part"].nunique().max() == 1
    assert len(pd.read_csv(tmp_path / "scores.csv")) == (split["part"] == "test").sum()
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "auc_by_k",
        "auc_by_alpha",
        "time_by_k",
    }


def test_adaptation_beats_lr_all_on_woods_mammography(data):
    table = pd.read_csv(data / "tables/woods_mammography.csv", header=None)
    X, y = table.iloc[:, :6].to_numpy(), (table[6] == "'1'").to_numpy()
    gains = []
    for seed in range(40):
        parts = split_cases(y, None, seed, library_negatives=446)
        train, test, known = (parts == part for part in ("train", "test", "library"))
        model = CaseAdaptiveClassifier(alpha="cv")
        model.fit(X[train], y[train], CaseLibrary(X[known], y[known]))
        pooled_model = LogisticRegression(solver="newton-cholesky")
        pooled_model.fit(X[train | known], y[train | known], np.full((train | known).sum(), 1e4))
        areas = [
            roc_auc_score(y[test], m.decision_function(X[test])) for m in (model, pooled_model)
        ]
        gains.append(areas[0] - areas[1])
    assert np.mean(gains) >= 0.015

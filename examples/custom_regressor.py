"""Plug any scikit-learn regressor into massive training, and score new scans with it."""

import tempfile
from pathlib import Path

from sklearn.ensemble import ExtraTreesRegressor

import mtdist

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        known, new = directory / "known", directory / "new"
        mtdist.simulate_phantoms(known, 4, seed=0, size="tiny", positions=["supine"])
        mtdist.simulate_phantoms(new, 1, seed=10, size="tiny", positions=["supine"])
        mtdist.ingest(known, directory / "study", manifest=known / "manifest.csv")
        mtdist.detect(directory / "study")

        # A model file cannot hold a forest, so the model stays in memory. For a regressor that it
        # can hold, such as Ridge, pass `out=` instead of `return_model`.
        _, model = mtdist.train(
            directory / "study",
            known / "truth.csv",
            known / "scans.csv",
            method=ExtraTreesRegressor(10, min_samples_leaf=5, max_features=0.2, random_state=0),
            settings={"folds": 2},
            return_model=True,
        )
        print(model.description)

        mtdist.run(new, directory / "results", model, manifest=new / "manifest.csv", report=False)
        result = mtdist.evaluate(directory / "results", new / "truth.csv", new / "scans.csv")
        marked = result.query("at == 'marked' and size == 'all'")
        print(marked[["measure", "by", "value"]].to_string(index=False))

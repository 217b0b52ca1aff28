"""The experiment of Jing, Yang and Nishikawa (2012), on 1,006 synthetic cases.

The paper's mammograms are not public. These cases have its sizes, and a curved class boundary.
"""

import numpy as np
import pandas as pd

import mtdist


def make_synthetic_cases():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1006, 9))
    risk = features[:, 0] + features[:, 1] ** 2 + features[:, 2] * features[:, 3]
    risk += rng.logistic(scale=0.5, size=1006)
    table = pd.DataFrame(features).add_prefix("feature_")
    return table.assign(malignant=risk >= np.sort(risk)[-360])


if __name__ == "__main__":
    cases = make_synthetic_cases()
    result = mtdist.adapt_experiment(
        cases,
        "malignant",
        ks=[6, 20, 50, 100],
        splits=5,
        data_name="1,006 synthetic cases with a curved class boundary",
        out="case-adaptive",
    )
    runs = result[
        ["sweep", "method", "k", "split_auc_mean", "split_auc_p10", "split_auc_p90"]
    ].to_dataframe()
    summary = runs.query("sweep == 'none' or (sweep == 'k' and k == 100)").drop(columns="sweep")
    print("Test AUC over 5 random splits of 1,006 synthetic cases")
    print(summary.to_string(index=False, na_rep="", float_format="{:.3g}".format))
    print("The paper's Figures 3 to 5 and the tables are in case-adaptive/\n")

    # The same in daily use: keep a library, and classify new cases with their similar ones.
    mtdist.build_library("case-adaptive/library", cases[5:], "malignant", replace=True)
    print(
        mtdist.adapt_predict(cases[:5], "case-adaptive/library", similar=1).to_string(index=False)
    )

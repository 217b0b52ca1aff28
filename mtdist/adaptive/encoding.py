"""Encoding of a table's numbers, categories and missing values as features."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

log = logging.getLogger("mtdist")


@dataclass(frozen=True)
class Encoding:
    """Median or mode imputation, followed by one-hot encoding of text columns.

    There is no missing-value indicator, because in clinical tables it tends to leak the label.
    The methods take a table of float columns (NaN where missing) and text columns ("" where
    missing).

    Parameters
    ----------
    fill_values : dict
        The value that replaces a missing one, for every column in order.
    categories : dict
        The categories of each text column.
    """

    fill_values: dict[str, Any]
    categories: dict[str, list[str]]

    @classmethod
    def fit(cls, table: pd.DataFrame) -> Self:
        """Return the encoding with the medians, modes and categories of `table`."""
        fill_values: dict[str, Any] = {}
        categories = {}
        for name, column in table.items():
            if pd.api.types.is_float_dtype(column):
                fill_values[name] = float(column.median()) if column.notna().any() else 0.0
            else:
                counts = column[column != ""].value_counts().sort_index()
                fill_values[name] = counts.idxmax() if len(counts) else ""
                categories[name] = counts.index.tolist()
        return cls(fill_values, categories)

    @property
    def feature_names(self) -> list[str]:
        """The names of the encoded features, in order."""
        names = []
        for name in self.fill_values:
            if name in self.categories:
                names += [f"{name}={category}" for category in self.categories[name]]
            else:
                names.append(name)
        return names

    def find_missing_values(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a boolean table that is true where `transform` imputes a value."""
        is_missing = table.isna()
        for name in self.categories:
            is_missing[name] = table[name] == ""
        return is_missing

    def find_unknown_categories(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a boolean table of the text columns that is true for an unknown category."""
        columns = {name: ~table[name].isin(["", *known]) for name, known in self.categories.items()}
        return pd.DataFrame(columns, table.index, dtype=bool)

    def transform(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the features of `table`, and log imputed values and unknown categories."""
        missing_counts = self.find_missing_values(table).sum()
        for name, count in missing_counts[missing_counts > 0].items():
            log.warning(f"{name!r} is missing in {count} rows; imputed {self.fill_values[name]!r}")
        for name, is_unknown in self.find_unknown_categories(table).items():
            if is_unknown.any():
                log.warning(
                    f"{name!r} has an unknown category, such as {table[name][is_unknown].iloc[0]!r}"
                    f", in {is_unknown.sum()} rows; encoded as all zeros"
                )
        features = {}
        for name, fill_value in self.fill_values.items():
            if name in self.categories:
                categories = self.categories[name]
                codes = pd.Index(categories).get_indexer(table[name].replace("", fill_value))
                for code, category in enumerate(categories):
                    features[f"{name}={category}"] = codes == code
            else:
                values = table[name].to_numpy(float)
                features[name] = np.where(np.isnan(values), fill_value, values)
        return pd.DataFrame(features, table.index, dtype=np.float64)

    def redact_unused_categories(self, feature_means: pd.Series) -> "Encoding":
        """Replace the name of each category that no case has, keeping its all-zero feature.

        Parameters
        ----------
        feature_means : Series
            The mean of each encoded feature over the cases, by feature name.

        Returns
        -------
        Encoding
        """
        fill_values, categories = dict(self.fill_values), {}
        for name, known in self.categories.items():
            frequencies = [feature_means[f"{name}={category}"] for category in known]
            # Categories are case-folded, so no table's value equals an upper-case placeholder.
            categories[name] = [
                category if frequencies[code] > 0 else f"REMOVED-{code}"
                for code, category in enumerate(known)
            ]
            if known and fill_values[name] not in categories[name]:
                fill_values[name] = categories[name][np.argmax(frequencies)]
        return Encoding(fill_values, categories)

"""How groups differ in Table 1. All of it follows from figures that the table shows."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from wardsum.learning.methods.statistics.description import Count, Summary
from wardsum.learning.tensors import Floats

Comparison = dict[str, Any]


def of_means(groups: Sequence[Summary]) -> Comparison:
    """Welch's test, and the standardised difference averaged over pairs of groups."""
    from scipy.stats import f

    known = [(g.known.at_most or g.known.value, g.mean, g.sd) for g in groups if g.sd]
    if len(known) < 2 or len(known) < len(groups):
        return {}
    sizes, means, spreads = np.array(known, float).T
    count, weights = len(sizes), sizes / spreads**2
    between = weights @ (means - np.average(means, weights=weights)) ** 2 / (count - 1)
    doubt = ((1 - weights / weights.sum()) ** 2 / (sizes - 1)).sum() / (count**2 - 1)
    differences = [
        abs(means[a] - means[b]) / np.sqrt((spreads[a] ** 2 + spreads[b] ** 2) / 2)
        for a, b in combinations(range(count), 2)
    ]
    p = f.sf(between / (1 + 2 * (count - 2) * doubt), count - 1, 1 / (3 * doubt))
    return {"smd": float(np.mean(differences)), "p": float(p)}


def of_levels(groups: Sequence[Summary], sizes: Sequence[Count]) -> Comparison:
    """Pearson's chi-squared test, and Yang and Dalton's (2012) standardised difference.

    Levels that are inexact in some group count as one, with any few missing values.
    """
    from scipy.stats import chi2_contingency

    if len(groups) < 2:
        return {}
    exact = ~np.array([[count.at_least for count in g.levels] for g in groups]).any(axis=0)
    table = np.array([[count.value for count in g.levels] for g in groups], float)[:, exact]
    if not exact.all():
        known = [size.value - g.missing.value for size, g in zip(sizes, groups, strict=True)]
        table = np.column_stack([table, (known - table.sum(axis=1)).clip(0)])
    table = table[:, table.any(axis=0)]
    if table.shape[1] < 2 or not table.any(axis=1).all():
        return {}
    shares = (table / table.sum(axis=1, keepdims=True))[:, 1:]
    return {
        "smd": float(np.mean([_distance(*pair) for pair in combinations(shares, 2)])),
        "p": float(chi2_contingency(table, correction=False).pvalue),
        "pooled": bool((~exact).sum() > 1),
    }


def _distance(first: Floats, second: Floats) -> float:
    spread = sum(np.diag(shares) - np.outer(shares, shares) for shares in (first, second)) / 2
    return math.sqrt(abs(float((first - second) @ np.linalg.pinv(spread) @ (first - second))))

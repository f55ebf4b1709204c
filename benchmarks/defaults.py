"""Ready table models with default settings, whatever the sites and the outcome, on made-up rows.

Each model is judged on fresh patients, beside the same model trained at one site and beside
scikit-learn's logistic regression.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import wardsum as ws

MODELS = ("logistic", "mlp", "rdbn", "autoencoder")
SITES, SPLITS = (3, 10, 100), ("even", "skewed")
# They make about 45% and 9% of the patients ill.
INTERCEPTS = {"common": -0.3, "rare": -3.0}
_COLUMNS = list("abcdefgh")
_PATIENTS, _WITH_NOISE, _FRESH = 2000, 5000, 20_000
_SCHEMA = "\n".join(
    [
        "version = 1",
        *(f'[columns.{name}]\nkind = "number"\nbounds = [-5, 5]' for name in _COLUMNS),
        '[columns.ill]\nkind = "integer"\nbounds = [0, 1]',
    ]
)
_SITE = '\n[columns.site]\nkind = "integer"\nbounds = [0, 9]'


def add_options(parser):
    parser.add_argument("--model", action="append", choices=MODELS, help="repeatable; else all")
    parser.add_argument("--sites", action="append", type=int, help="repeatable; else 3, 10 and 100")
    parser.add_argument("--split", action="append", choices=SPLITS)
    parser.add_argument("--outcome", action="append", choices=INTERCEPTS)
    parser.add_argument("--noise", choices=("with", "without"), help="ε = 1, or none; else both")


def patients(count, outcome, seed):
    random = np.random.default_rng(seed)
    x = 0.85 * random.normal(size=(count, len(_COLUMNS))) + 0.5 * random.normal(size=(count, 1))
    rows = pd.DataFrame(x.clip(-5, 5).round(2), columns=_COLUMNS)
    risk = expit(INTERCEPTS[outcome] + 1.3 * rows.a - 0.7 * rows.b + 0.4 * rows.c)
    return rows.assign(ill=(random.random(count) < risk).astype(int))


def risks(rows, fresh, study=None, **options):
    """What a model that is simulated on `rows` says of `fresh` patients."""
    with tempfile.TemporaryDirectory() as folder:
        data, new, schema, model = (Path(folder, n) for n in ("a.csv", "b.csv", "c.toml", "model"))
        rows.to_csv(data, index=False)
        fresh.to_csv(new, index=False)
        schema.write_text(_SCHEMA + (_SITE if "site" in rows else ""))
        usual = {"label": "ill", "encryption": "masks", "holdout": 0, "quiet": True}
        ws.simulate(study, data=data, schema=schema, save=model, **usual | options)
        return ws.TrainedModel.load(model).predict(new)["P(1)"].to_numpy(float)


def figures(risk, ill):
    scores = logit(risk.clip(1e-9, 1 - 1e-9))[:, None]
    return {
        "auc": roc_auc_score(ill, risk),
        "risk_error": risk.mean() - ill.mean(),
        "slope": LogisticRegression(C=1e9).fit(scores, ill).coef_[0, 0],
    }


def reference_auc(rows, fresh):
    fitted = LogisticRegression().fit(rows[_COLUMNS], rows.ill)
    return roc_auc_score(fresh.ill, fitted.decision_function(fresh[_COLUMNS]))


def run(options):
    cells = {}
    epsilons = {"with": [1], "without": [None], None: [None, 1]}[options.noise]
    cases = itertools.product(epsilons, options.model or MODELS, options.outcome or INTERCEPTS)
    for epsilon, model, outcome in cases:
        rows = patients(_WITH_NOISE if epsilon else _PATIENTS, outcome, 101)
        fresh = patients(_FRESH, outcome, 102)
        beside = {"scikit_learn_auc": reference_auc(rows, fresh)}
        if not epsilon:
            beside["pooled_auc"] = roc_auc_score(
                fresh.ill, risks(rows, fresh, model=model, sites=1)
            )
        for sites, split in itertools.product(options.sites or SITES, options.split or SPLITS):
            risk = risks(rows, fresh, model=model, sites=sites, split=split, epsilon=epsilon)
            name = f"{model}, {outcome}, {sites} {split} sites" + (", ε = 1" if epsilon else "")
            found = figures(risk, fresh.ill) | beside
            cells[name] = {key: round(float(value), 4) for key, value in found.items()}
            print(name, cells[name], flush=True)
    return cells

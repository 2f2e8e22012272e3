"""Fits a plain and a robust model of doctor visits, and runs the command on their results."""

import argparse
import csv
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax
from jax import Array

import wcgibbs as wg
from wcgibbs._cli.main import main
from wcgibbs._inputs.extras import import_extra

_TRAINING_GAMMA = 0.3
_LIMIT = 1.0


def _predict(params: dict[str, Array], features: Array) -> Array:
    return features @ params["slopes"] + params["intercept"]


def _squared_error(params: dict[str, Array], point: tuple[Array, Array]) -> Array:
    features, target = point
    return (_predict(params, features) - target) ** 2


def _load() -> tuple[Any, Any, dict[str, np.ndarray]]:
    """Returns the training data, the held-out data, and the held-out columns to report on."""
    table = import_extra("statsmodels.datasets.randhie", "demo").load_pandas().data
    held_out = np.random.default_rng(0).random(len(table)) < 0.3
    visits, features = table["mdvis"].to_numpy(), table.drop(columns="mdvis").to_numpy(float)
    features = (features - features[~held_out].mean(0)) / features[~held_out].std(0)
    target = np.log1p(visits)
    columns = {
        "log_visits": target,
        "health": np.where(table["hlthf"] + table["hlthp"] > 0, "fair or poor", "good"),
        "diseases": table["disea"].round().to_numpy(int),
        "coinsurance": np.expm1(table["lncoins"]).round().to_numpy(int),
    }
    return (
        (features[~held_out], target[~held_out]),
        (features[held_out], target[held_out]),
        {name: column[held_out] for name, column in columns.items()},
    )


def _main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m wcgibbs.demo", description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default="wcgibbs-demo.png",
        help="the plot to write; a .csv and an .html file of the same name are written too",
    )
    output = parser.parse_args(arguments).output
    if not output.parent.is_dir():
        parser.error(f"--output: there is no folder {output.parent}")
    results, page = output.with_suffix(".csv"), output.with_suffix(".html")
    if results.is_file() and not results.read_bytes().startswith(b"log_visits,health,"):
        parser.error(f"--output: this would overwrite {results}, which the demo did not write")
    figure = import_extra("matplotlib.figure", "demo").Figure((12, 4.4), layout="constrained")
    train, test, columns = _load()
    print(
        "RAND Health Insurance Experiment: squared error of a linear model of log(1 + visits),\n"
        f"fitted to {len(train[1]):,} rows and audited on {len(test[1]):,} others."
    )

    start = {"slopes": np.zeros(train[0].shape[1]), "intercept": 0.0}
    optimizer = optax.lbfgs()
    losses = {}
    for name, gamma in {"plain": 0.0, "robust": _TRAINING_GAMMA}.items():
        found = wg.train.fit(_squared_error, start, train, optimizer, gamma=gamma, steps=30).check()
        columns[name] = np.asarray(_predict(found.params, test[0]), float)
        losses[name] = (columns[name] - test[1]) ** 2
    with results.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])

    scored = ["audit", str(results), "--label", "log_visits", "--metric", "squared", "--prediction"]
    shifted = f"--shift-in health diseases coinsurance --limit {_LIMIT:g} --html".split()
    for command in ([*scored, *losses], [*scored, "plain", *shifted, str(page)]):
        print(f"\n$ wcgibbs {shlex.join(command)}\n", flush=True)
        if status := main(command):
            return status

    comparison = wg.compare_models(losses)
    left, right = figure.subplots(1, 2)
    wg.plot.risk_curves(comparison, left).set_title("Held-out worst-case squared error")
    wg.plot.differences(comparison, right).set_title(
        f"Training at gamma = {_TRAINING_GAMMA} against plain training"
    )
    figure.savefig(output, dpi=130)
    print(f"\nSaved {results}, {page} and {output}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())

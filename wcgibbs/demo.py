"""Fits models of doctor visits, audits them, and then moves one to people in worse health."""

import argparse
import csv
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import optax
from jax import Array

import wcgibbs as wg
from wcgibbs._cli.main import main
from wcgibbs._inputs.extras import import_extra

_TRAINING_GAMMA = 0.3
_LIMIT, _SHIFT_LIMIT = 1.0, 0.85
_FIRST_COLUMNS = b"log_visits,health,"  # These mark a table as the demo's own.


def _predict(params: dict[str, Array], features: Array) -> Array:
    return features @ params["slopes"] + params["intercept"]


def _squared_error(params: dict[str, Array], point: tuple[Array, Array]) -> Array:
    features, target = point
    return (_predict(params, features) - target) ** 2


def _load() -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Returns the features, a mask of the held-out rows, and the columns to report on."""
    table = import_extra("statsmodels.datasets.randhie", "demo").load_pandas().data
    held_out = np.random.default_rng(0).random(len(table)) < 0.3
    visits, features = table["mdvis"].to_numpy(), table.drop(columns="mdvis").to_numpy(float)
    features = (features - features[~held_out].mean(0)) / features[~held_out].std(0)
    columns = {
        "log_visits": np.log1p(visits),
        "health": np.where(table["hlthf"] + table["hlthp"] > 0, "fair or poor", "good"),
        "diseases": table["disea"].round().to_numpy(int),
        "coinsurance": np.expm1(table["lncoins"]).round().to_numpy(int),
        "disability": np.where(table["physlm"] > 0.5, "yes", "no"),
    }
    return features, held_out, columns


def _write(path: Path, columns: dict[str, np.ndarray]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def _run(*command: object) -> int:
    words = list(map(str, command))
    print(f"\n$ wcgibbs {shlex.join(words)}\n", flush=True)
    return main(words)


def _shift_files(output: Path) -> list[Path]:
    ends = "reference.csv", "new.csv", "shift.html"
    return [output.with_name(f"{output.stem}-{end}") for end in ends]


def _show_shift(reference: Path, new: Path, page: Path) -> int:
    """Fits a model to people in good health, and audits it on those in fair or poor health."""
    features, held_out, columns = _load()
    healthy, design = columns["health"] == "good", np.c_[features, np.ones(len(features))]
    fitted = healthy & ~held_out
    # The columns of health are constant here, so the intercept alone should carry them.
    design = design[:, np.r_[np.ptp(features[fitted], axis=0) > 0, True]]
    slopes = np.linalg.lstsq(design[fitted], columns["log_visits"][fitted])[0]
    columns["prediction"] = design @ slopes
    for path, rows in ((reference, healthy & held_out), (new, ~healthy)):
        _write(path, {name: column[rows] for name, column in columns.items()})
    print(
        f"\nA real shift: a model fitted to people in good health ({fitted.sum():,} rows) now "
        "meets people in fair or poor health."
    )
    scored = "--label log_visits --prediction prediction --metric rmse"
    flags = f"{scored} --shift-in diseases disability coinsurance --limit {_SHIFT_LIMIT} --html"
    return _run("shift", reference, new, *flags.split(), page)


def _main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m wcgibbs.demo", description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default="wcgibbs-demo.png",
        help="the plot to write; the .csv and .html files are named after it",
    )
    output = parser.parse_args(arguments).output
    if not output.parent.is_dir():
        parser.error(f"--output: there is no folder {output.parent}")
    results, page = output.with_suffix(".csv"), output.with_suffix(".html")
    reference, new, shift_page = _shift_files(output)
    for path in (results, reference, new):
        if path.is_file() and not path.read_bytes().startswith(_FIRST_COLUMNS):
            parser.error(f"--output: this would overwrite {path}, which the demo did not write")
    figure = import_extra("matplotlib.figure", "demo").Figure((12, 4.4), layout="constrained")
    features, held_out, columns = _load()
    train, test = ((features[x], columns["log_visits"][x]) for x in (~held_out, held_out))
    columns = {name: column[held_out] for name, column in columns.items()}
    del columns["disability"]  # Only the real shift names it.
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
    _write(results, columns)

    scored = ["audit", str(results), "--label", "log_visits", "--metric", "squared", "--prediction"]
    shifted = f"--shift-in health diseases coinsurance --limit {_LIMIT:g} --html".split()
    for command in ([*scored, *losses], [*scored, "plain", *shifted, str(page)]):
        if status := _run(*command):
            return status
    if status := _show_shift(reference, new, shift_page):
        return status

    comparison = wg.compare_models(losses)
    left, right = figure.subplots(1, 2)
    wg.plot.risk_curves(comparison, left).set_title("Held-out worst-case squared error")
    wg.plot.differences(comparison, right).set_title(
        f"Training at gamma = {_TRAINING_GAMMA} against plain training"
    )
    figure.savefig(output, dpi=130)
    print(f"\nSaved {results}, {page} and {output}")
    print(f"Saved the real shift as {reference}, {new} and {shift_page}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())

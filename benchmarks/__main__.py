"""Times wcgibbs beside its peers on the present back end, and checks every answer."""

import argparse
import dataclasses
import json
import math
import sys
from pathlib import Path

from benchmarks import (
    balls,
    generalization,
    kernel,
    large,
    machine,
    robustness,
    single,
    sweeps,
    training,
    variants,
)
from benchmarks.harness import Record, Suite

SUITES: dict[str, Suite] = {
    "solve": single.solve,
    "kernel": kernel.against_one_pass,
    "variants": variants.beside_plain,
    "balls": balls.solves_and_sweeps,
    "short": balls.short_solves,
    "large": large.streaming,
    "gamma-sweep": sweeps.over_gamma,
    "model-sweep": sweeps.over_models,
    "compile": single.compilation,
    "memory": single.memory,
    "gibbs": generalization.gibbs,
    "bounds": generalization.bounds,
    "reports": generalization.reports,
    "full-batch": training.full_batch,
    "minibatch": training.minibatch,
    "robustness": robustness.worth,
}
# The other suites need only jax, optax and chex.
_NEEDS = {"reports": ("narwhals", "tqdm"), "robustness": ("scikit-learn", "statsmodels")}


def _run(suite: Suite, quick: bool, bandwidth: float) -> list[Record]:
    records: list[Record] = []
    for record in suite(quick):
        records.append(record)
        first = next(r for r in records if (r.case, r.size) == (record.case, record.size))
        line = f"{record.case:<18}{record.size:>11,}  {record.method:<30}"
        if record.seconds and first.seconds:
            line += f"{1e3 * record.seconds:>12,.3f} ms {record.seconds / first.seconds:>9.3g}x"
            if record.bytes_read:
                record.extra["time / memory floor"] = record.seconds * bandwidth / record.bytes_read
        if record.error is not None:
            line += f"  error {record.error:.1e}"
        print(
            line + "".join(f"  {name} {value:.3g}" for name, value in record.extra.items()),
            flush=True,
        )
    return records


def _as_json(record: Record) -> dict[str, object]:
    fields = dataclasses.asdict(record)
    failed = record.error is not None and not math.isfinite(record.error)
    return {**fields, "error": "failed"} if failed else fields


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument(
        "--quick", action="store_true", help="small sizes: checks answers, not times"
    )
    parser.add_argument("--output", type=Path, default="benchmark-results", help="a folder")
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite named {unknown[0]}; choose from {', '.join(SUITES)}")
    options.output.mkdir(parents=True, exist_ok=True)

    hardware = machine.describe(options.quick)
    print(
        f"{hardware['device']} ({hardware['processor']}),",
        f"{hardware['bytes_per_second'] / 1e9:.1f} GB/s;",
        f"KL by the {hardware['kl_solver']}",
    )
    if hardware["skipped_peers"]:
        print("Not installed, so skipped:", ", ".join(hardware["skipped_peers"]))
    results, wrong = {}, []
    for name in options.suites or SUITES:
        print(f"\n{name}")
        if missing := [each for each in _NEEDS.get(name, ()) if not machine.version(each)]:
            print("Skipped, for want of", ", ".join(missing))
            continue
        records = _run(SUITES[name], options.quick, hardware["bytes_per_second"])
        wrong += [r for r in records if r.tolerance and not (r.error or 0) <= r.tolerance]
        results[name] = [_as_json(record) for record in records]
        report = {"hardware": hardware, "quick": options.quick, "results": results}
        (options.output / "results.json").write_text(json.dumps(report, indent=1))
        if machine.version("matplotlib"):
            from benchmarks import figures

            figures.draw(name, records, options.output)
    for record in wrong:
        print("Wrong answer:", record, file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())

"""One figure a suite: time against size where sizes vary, and bars where they do not."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Record


def draw(name: str, records: list[Record], folder: Path) -> None:
    cases = list(dict.fromkeys(record.case for record in records))
    methods = list(dict.fromkeys(record.method for record in records))
    figure = Figure((1 + 4.5 * len(cases), 4), layout="constrained")
    for ax, case in zip(figure.subplots(1, len(cases), squeeze=False)[0], cases, strict=True):
        own = [record for record in records if record.case == case]
        unit = "seconds" if own[0].seconds else next(iter(own[0].extra))
        values = [record.seconds or record.extra[unit] for record in own]
        if len({record.size for record in own}) > 1:
            for index, method in enumerate(methods):
                points = [
                    (r.size, v) for r, v in zip(own, values, strict=True) if r.method == method
                ]
                if len(points) > 1:
                    ax.loglog(*zip(*points, strict=True), "o-", color=f"C{index}", label=method)
            ax.set(xlabel="n", ylabel=unit)
            ax.legend(frameon=False)
        else:
            ax.bar_label(ax.barh([record.method for record in own], values), fmt=" %.3g")
            ax.set(xlabel=unit)
            ax.margins(x=0.2)
            ax.invert_yaxis()
        ax.set_title(f"{name}: {case}")
    figure.savefig(folder / f"{name}.png", dpi=110)

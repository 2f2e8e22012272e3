"""The figures of each report's HTML page."""

import dataclasses
import io
import warnings
from collections.abc import Callable

from wcgibbs._audit.comparison import ModelComparison
from wcgibbs._audit.result import Audit
from wcgibbs._audit.summary import narrow_slices
from wcgibbs._generalization.attribution import GapAttribution
from wcgibbs._inputs.extras import import_extra
from wcgibbs._report.blocks import figures_of
from wcgibbs.plot._curves import differences, risk_curves
from wcgibbs.plot._gaps import gap
from wcgibbs.plot._rows import group_lifts, slices


@figures_of.register
def _audit_figures(report: Audit) -> list[tuple[str, bytes]]:
    report = dataclasses.replace(report, slices=narrow_slices(report))  # As in the page's table.
    plots = [
        ("The worst case, with 95% intervals", risk_curves, True),
        ("The weakest slices, and their share of the data", slices, report.slices),
        (
            "The groups that the worst case favours",
            group_lifts,
            report.groups and not report.slices,
        ),
    ]
    return [(caption, _svg(draw, report)) for caption, draw, wanted in plots if wanted]


@figures_of.register
def _comparison_figures(report: ModelComparison) -> list[tuple[str, bytes]]:
    return [
        ("Each model's worst case, with 95% intervals", _svg(risk_curves, report)),
        ("Their difference, with paired 95% intervals", _svg(differences, report)),
    ]


@figures_of.register
def _gap_figures(report: GapAttribution) -> list[tuple[str, bytes]]:
    return [("Where the gap comes from", _svg(gap, report))]


def _svg(draw: Callable[..., object], result: object) -> bytes:
    """Draws a result as SVG. The bytes do not depend on the user's matplotlib style or backend."""
    figure, style = (import_extra(f"matplotlib.{name}", "plot") for name in ("figure", "style"))
    settings = {"svg.fonttype": "none", "svg.hashsalt": "wcgibbs", "font.size": 12}
    with style.context(["default", settings]), warnings.catch_warnings():
        # The browser draws the text in its own fonts, so glyphs that matplotlib lacks do no harm.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        canvas, file = figure.Figure((5.6, 4.2), layout="constrained"), io.BytesIO()
        draw(result, canvas.subplots())
        canvas.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()

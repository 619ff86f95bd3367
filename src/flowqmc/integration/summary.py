"""A result as a table."""

import html
import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from flowqmc.targets.outputs import Layout

if TYPE_CHECKING:
    from flowqmc.integration.result import Result

_MOST_ROWS = 40


def table(result: "Result") -> list[tuple[str, ...]]:
    """A header, then some of the outputs, then the log evidence."""
    estimate, size = result.estimate, result.layout.size
    plain = estimate.log_evidence_stderr == 0
    values, errors = (
        (estimate.integral, estimate.integral_stderr) if plain else (estimate.mean, estimate.stderr)
    )
    rows: list[tuple[str, ...]] = [
        ("", "integral" if plain else "mean", "stderr", "" if plain else "sd")
    ]
    for i in map(int, globals_first(result, result.layout)[:_MOST_ROWS]):
        error = f"{'' if estimate.hits[i] else '< '}{errors[i]:.1e}"
        spread = "" if plain else f"{estimate.spread[i]:.3g}"
        rows.append((result.layout.label(i), significant(values[i], errors[i]), error, spread))
    if size > _MOST_ROWS:
        rows.append((f"({size - _MOST_ROWS:,} more)", "", "", ""))
    if math.isnan(result.log_evidence):
        rows.append(("log evidence", "withheld", "", ""))
    elif not plain:
        error = result.log_evidence_stderr
        rows.append(("log evidence", significant(result.log_evidence, error), f"{error:.1e}", ""))
    return rows


def globals_first(result: "Result", layout: Layout) -> np.ndarray:
    """The order in which to show the elements of `layout`, if only some can be shown."""
    order, transport = np.arange(layout.size), result.transport
    if layout.size <= _MOST_ROWS:
        return order
    if layout.keys is not None:
        sizes = [math.prod(shape) for shape in layout.shapes]
        return np.argsort(np.repeat(sizes, sizes), kind="stable")
    if layout == result.point_layout and layout.size == transport.target_dim:
        return np.argsort(~np.isin(order, transport.own_coordinates(order[None])), kind="stable")
    return order


def footnotes(result: "Result") -> list[str]:
    """The verdict, the cost and the main diagnostics."""
    d = result.diagnostics
    verdict = "Reliable" if result.reliable else "NOT RELIABLE"
    rate = f", error ~ n^{d.convergence_rate:.2f}" if math.isfinite(d.convergence_rate) else ""
    notes = [
        f"{verdict}. Stopped by {result.stop_reason} after {result.n_evaluations:,} evaluations "
        f"({d.replicates} replicates of {d.n:,} points).",
        f"ESS {d.ess:,.0f} ({d.ess_share:.0%}), Pareto k {d.pareto_k:.2f}, "
        f"folded {d.folded_share:.2g}{rate}.",
    ]
    if d.invalid_points:
        notes.append(f"{d.invalid_points:,} evaluations gave no number and were counted as zero.")
    return [*notes, *d.reasons, *d.evidence_notes]


def as_text(result: "Result") -> str:
    """The table and its footnotes in aligned plain text."""
    notes = (textwrap.fill(note, 100) for note in footnotes(result))
    return "\n".join([aligned(table(result)), "", *notes])


def as_html(result: "Result") -> str:
    """The table and its footnotes for a notebook."""
    header, *body = ([html.escape(cell) for cell in row] for row in table(result))
    head = "".join(f"<th>{cell}</th>" for cell in header)
    rows = "".join(
        f"<tr><th>{label}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for label, *cells in body
    )
    notes = "<br>".join(map(html.escape, footnotes(result)))
    # The classes keep MathJax, in Jupyter and in Sphinx, from reading names as formulas.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table><p>{notes}</p></div>"
    )


def aligned(rows: list[tuple[str, ...]]) -> str:
    """Rows of text as columns: the first flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in cells)


def significant(value: float, stderr: float) -> str:
    """`value` with one digit more than its standard error resolves."""
    if not (math.isfinite(value) and 0 < stderr < math.inf):
        return f"{value:.6g}"
    decimals = 1 - math.floor(math.log10(stderr))
    if 0 <= decimals <= 12 and abs(value) < 1e9 and (abs(value) > 1e-4 or abs(value) < 10 * stderr):
        return f"{value:.{decimals}f}"
    digits = decimals + math.floor(math.log10(abs(value) or stderr))
    return f"{value:.{min(max(digits, 1), 15)}e}"

"""The packages import one another as docs/architecture.md says."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "flowqmc"


def rows_of_parts():
    """Each part's row in the page's table, counted from the top."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`[^|]+)\|", page, re.M)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def test_every_part_is_in_the_table():
    parts = {path.stem for path in SOURCE.iterdir() if path.suffix in ("", ".py")}
    assert {part for part in parts if not part.startswith("__")} == set(rows_of_parts())


def test_imports_at_the_top_of_a_module_point_down_the_table():
    rows, upward = rows_of_parts(), []
    for path in SOURCE.rglob("*.py"):
        own = rows.get(Path(path.relative_to(SOURCE).parts[0]).stem, -1)
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("flowqmc.")
            if is_ours and rows[node.module.split(".")[1]] < own:
                upward.append(f"{path.relative_to(SOURCE)} imports {node.module}")
    assert not upward

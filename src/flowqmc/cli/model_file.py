"""Running the user's Python or Stan file, to get the target that it defines."""

import runpy
import sys
from pathlib import Path
from typing import Any

MODULE_NAME = "__flowqmc_model__"
"""Not "__main__", so guarded code is skipped; and not importable, so workers get it by value."""


def run_model_file(path: Path, data: Path | None) -> dict[str, Any]:
    """The file's variables. Python code can import the modules beside it, as a script can."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() == ".stan":
        from flowqmc.targets.target import Target

        return {"target": Target.from_stan(path, data)}
    if path.suffix.lower() != ".py":
        raise ValueError(
            f"{path} is not a Python file that defines a Target, nor a Stan program ending in .stan"
        )
    if data is not None:
        raise ValueError(f"--data goes with a Stan program; {path} must read its own")
    sys.path.insert(0, str(path.resolve().parent))
    return runpy.run_path(str(path), run_name=MODULE_NAME)


def target_in(variables: dict[str, Any], name: str | None, path: Path) -> Any:
    """The Target of this name; by default the one called `target`, or else the only one."""
    from flowqmc.targets.target import Target

    names = [key for key, value in variables.items() if isinstance(value, Target)]
    name = name or (names[0] if len(names) == 1 else "target")
    if name in names:
        return variables[name]
    if names:
        raise ValueError(f"{path} has no Target named {name!r}; choose from {names} with --target")
    raise ValueError(
        f"{path} defines no Target; add a line such as target = flowqmc.Target(log_density, dim=2)"
    )

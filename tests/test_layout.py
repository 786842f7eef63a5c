"""What import-linter's contracts leave open."""

import graphlib
import re
import tomllib
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent


def test_no_files_import_each_other_in_a_circle():
    """The contracts compare siblings, so they miss a circle through a package's own __init__.py."""
    graph = grimp.build_graph("parmod", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_the_picture_shows_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    outer, runtime = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    place = outer.index("runtime")
    layers = [*outer[:place], *(re.sub(r"(\w+)", r"runtime/\1", row) for row in runtime), *outer[place + 1 :]]
    picture = re.search(r"```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)[1]
    rows = [re.findall(r"│ ([\w/]+?)(?:/|\.py) ", row) for row in picture.splitlines()]
    assert [" | ".join(names) for names in rows if names] == layers

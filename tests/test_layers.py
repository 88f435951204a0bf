"""Imports point one way, and the command starts without torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A module may import from its own entry, and from the lines above it.
LAYERS = [
    {"_C", "_extension", "_extras"},
    {"taxonomy"},
    {"ops"},
    {"losses", "probabilities"},
    {"calibration"},
    {"decoding"},
    {"head", "images", "metrics", "saved_scores"},
    {"models"},
    {"runs"},
    {"deploy", "training"},
    {"report"},
    {"cli"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def imported_parts(path):
    """The parts of hrnfast that a file imports, inside functions too. A top-level name counts as __init__."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package == "hrnfast" and part != "__version__":
                yield "head" if part == "kernels" else part if part in HEIGHT else "__init__"


def test_imports_point_one_way():
    owners = dict.fromkeys((ROOT / "kernels").glob("*.py"), "head")  # its Triton half
    for path in (ROOT / "hrnfast").rglob("*.py"):
        owners[path] = path.relative_to(ROOT).parts[1].removesuffix(".py")
    wrong = {
        f"{path.relative_to(ROOT)} imports {part}"
        for path, own in owners.items()
        for part in imported_parts(path)
        if part != own and HEIGHT[part] >= HEIGHT[own]
    }
    assert len(owners) > 100 and not wrong


@pytest.mark.parametrize("arguments", [["--help"], ["taxonomy", "--help"]])
def test_help_needs_no_torch(arguments):
    script = "import sys; sys.modules.update(torch=None, numpy=None); from hrnfast.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Usage" in result.stdout


def test_every_top_level_name_loads():
    import hrnfast

    assert all(callable(getattr(hrnfast, name)) for name in hrnfast.__all__)

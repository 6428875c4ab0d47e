"""Every op's `CASES`, for the tests that treat all ops alike."""

import importlib
from pathlib import Path

FILES = sorted(Path(__file__).with_name("ops").glob("test_*.py"))
CASES = {
    name: case
    for file in FILES
    for module in [importlib.import_module(f"tests.kernellib.ops.{file.stem}")]
    for name, case in getattr(module, "CASES", {}).items()
}

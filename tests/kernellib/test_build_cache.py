"""setup.py takes a compiled object again only if nothing that the compiler reads has changed."""

import ctypes
import itertools
import shutil

import pytest

from tests.kernellib.processes import ROOT, build


@pytest.mark.parametrize("header", ["tuning.h", "a table#1.inc"])
def test_a_header_beside_its_source_and_a_damaged_object(tmp_path, header):
    for name in ("setup.py", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    (folder := tmp_path / "kernellib").mkdir()
    exported = 'extern "C" __attribute__((visibility("default"))) int tile() { return TILE; }'
    (folder / "native.cc").write_text(f'#include "{header}"\n{exported}\n')
    cache, numbers = tmp_path / "objects", itertools.count()

    def built_tile(tile):
        (folder / header).write_text(f"#define TILE {tile}\n")
        built = build(tmp_path, f"lib{next(numbers)}", KERNELLIB_BUILD_CACHE=str(cache))
        return ctypes.CDLL(next(built.rglob("*.so"))).tile()

    assert built_tile(1) == 1
    (first,) = cache.iterdir()
    inode = first.stat().st_ino
    assert [built_tile(2), built_tile(1)] == [2, 1]
    assert first.stat().st_ino == inode
    first.write_bytes(bytes(64) + first.read_bytes()[64:])
    assert built_tile(1) == 1

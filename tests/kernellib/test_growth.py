"""Memory, as the compiler and the native kernels count it. `kbench peers --growth` has time."""

import sys

import jax
import numpy as np
import pytest

import kernellib as kl
from tests.kernellib.abstract_calls import floats, ints, sparse_product
from tests.kernellib.processes import python

GROWING = {
    "rope": lambda n: (kl.rope, floats(4, 8, 256 * n, 64)),
    "argmax": lambda n: (kl.argmax, floats(64, 4096 * n)),
    # Both the segments and the cut axis grow, so anything sized by their product grows 100-fold.
    "segmented": lambda n: (
        kl.segmented_matmul,
        floats(64, 2048 * n),
        floats(2048 * n, 64),
        ints(16 * n),
    ),
    "grouped": lambda n: (
        kl.grouped_matmul,
        floats(2048 * n, 64),
        floats(16 * n, 64, 64),
        ints(16 * n),
    ),
    "write": lambda n: (
        kl.paged_write_slots,
        *[floats(2, 64 * n, 16, 64)] * 2,
        *[floats(32 * n, 2, 64)] * 2,
        ints(32 * n),
    ),
    "fromdense": lambda n: (
        lambda x, **options: kl.sparse.fromdense(x, 500 * n, return_count=True, **options),
        floats(200 * n, 200),
    ),
    "matvec": lambda n: (sparse_product, floats(5000 * n), ints(5000 * n, 2), floats(1000 * n)),
}


@pytest.mark.parametrize("name", GROWING)
def test_ten_times_the_size_needs_at_most_ten_times_the_memory(name, cpu_implementation):
    def needed(factor):
        function, *arguments = GROWING[name](factor)
        jitted = jax.jit(lambda *args: function(*args, implementation=cpu_implementation))
        compiled, before = jitted.lower(*arguments).compile(), kl.scratch_bytes()
        jax.block_until_ready(compiled(*(np.ones(x.shape, x.dtype) for x in arguments)))
        memory = compiled.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes + kl.scratch_bytes() - before

    assert needed(10) <= 10 * needed(1) + 4096  # Buffers are padded for alignment.


# A child's `ru_maxrss` starts at its parent's, which would hide any smaller peak. VmHWM does not.
RESIDENT = """
import pathlib, jax, jax.numpy as jnp, kernellib as kl

def memory_bytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    kibibytes = status.split(field + ":")[1].split()[0]
    return 1024 * int(kibibytes)

options = {"return_count": True, "implementation": "native"}
convert = jax.jit(lambda x: kl.sparse.fromdense(x, 10**7, **options))
x = jnp.ones((10**4, 10**4), jnp.int8).block_until_ready()
compiled = convert.lower(x).compile()
before = memory_bytes("VmRSS")
m, _ = jax.block_until_ready(compiled(x))
print(memory_bytes("VmHWM") - before, kl.scratch_bytes())
print(*m.indices[-1].tolist())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_the_scratch_of_fromdense_follows_its_result():
    grown, scratch, *last = map(int, python(RESIDENT).stdout.split())
    result = 9 * 10**7
    assert 0 < scratch < result
    assert result / 2 < grown < 2 * result  # The lower bound shows that the peak was seen.
    assert last == [999, 9999]


def test_the_check_of_fromdense_holds_no_copy_of_its_result():
    convert = jax.jit(lambda x: kl.sparse.fromdense(x, 10**5, implementation="native"))
    assert convert.lower(floats(1000, 1000)).compile().memory_analysis().temp_size_in_bytes < 4096

"""Where a fork's memory and code lie. Left alone, all forks of a server place them alike."""

import ctypes
import mmap
import random
import resource
import sys

LEAST_SHIFT = 1 << 30
_NO_ACCESS, _FAILED = 0, ctypes.c_void_p(-1).value


def heap_padding(seed: int) -> list[bytes]:
    """Returns allocations that shift all later ones while they live. Seed 0 gives none.

    Forks of one server and one build place their buffers alike, so a lucky place would repeat from
    block to block and pass for a change.
    """
    chance = random.Random(seed)
    count = chance.randrange(256) if seed else 0
    return [bytes(int(2 ** chance.uniform(9, 16))) for _ in range(count)]


def move_later_code() -> None:
    """Gives the libraries that this process is yet to load addresses of its own.

    The branch predictor knows addresses and not processes. Workers with the same code in the same
    place train it for each other, and a build that differs from most then reads a third slower.
    """
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if sys.platform != "linux" or is_limited:  # Reserved addresses count against a limit.
        return
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p

    def reserve(size: int) -> int:
        flags, start = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, ctypes.c_long(0)
        return int(libc.mmap(None, ctypes.c_size_t(size), _NO_ACCESS, flags, -1, start))

    # Whole pages, so that every buffer keeps its place in the first cache.
    shift = LEAST_SHIFT + random.SystemRandom().randrange(0, LEAST_SHIFT, mmap.PAGESIZE)
    if (reserved := reserve(shift)) == _FAILED:
        return
    # Linux takes the first gap that fits, so those on libc's side of the reservation are filled.
    libc_is_above = (ctypes.cast(libc.mmap, ctypes.c_void_p).value or 0) > reserved
    size = LEAST_SHIFT
    while size >= mmap.PAGESIZE and (address := reserve(size)) != _FAILED:
        if (address > reserved) != libc_is_above:
            libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))
            size //= 2

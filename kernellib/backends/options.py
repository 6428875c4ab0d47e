"""What a Mosaic kernel is told besides its operands."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class KernelOptions:
    """Hashable, so that it can be a static argument."""

    interpret: bool = False
    tiles: tuple[tuple[str, int], ...] = ()

    def tile_sizes(self, **defaults: int) -> dict[str, int]:
        """The kernel's default tile sizes, overridden by the caller's."""
        chosen = dict(self.tiles)
        if unknown := sorted(chosen.keys() - defaults.keys()):
            raise ValueError(f"tiles has {unknown}, but this kernel's tiles are {sorted(defaults)}")
        return defaults | chosen

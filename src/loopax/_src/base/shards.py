"""Which part of some axes each device holds, from and to XLA's descriptions of sharded arrays."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

Axes = tuple[int | None, ...]
"""For each dimension of an array, the axis that it is, or None if every device needs all of it."""


@dataclasses.dataclass(frozen=True)
class Shards:
    """`places[device][axis]` is the device's part of that axis. Devices with equal places are replicas."""

    places: tuple[tuple[int, ...], ...]

    @classmethod
    def following(cls, sizes: Sequence[int], devices: int, arrays: Sequence[tuple[Axes, Any]]) -> Shards:
        """Splits each axis as finely as one of `arrays` is split, given with its `HloSharding`.

        Parts must be equal: XLA pads the last of uneven ones, and the padding is no item.
        """
        columns: list[list[int]] = []
        for axis, size in enumerate(sizes):
            offers = [_parts(sharding, axes.index(axis)) for axes, sharding in arrays if axis in axes]
            even = (parts for parts in offers if parts and size % (max(parts) + 1) == 0)
            fitting = (parts for parts in even if _is_product([*columns, parts]))
            columns.append(max(fitting, key=max, default=[0] * devices))
        return cls(tuple(tuple(column[device] for column in columns) for device in range(devices)))

    def count(self, axis: int | None) -> int:
        return 1 if axis is None else 1 + max(place[axis] for place in self.places)

    @property
    def split(self) -> list[int]:
        """The axes that have several parts."""
        return [axis for axis in range(len(self.places[0])) if self.count(axis) > 1]

    def groups(self, across: Collection[int]) -> list[list[int]]:
        """The sets of devices that hold each part of the axes `across` once, and agree on the others."""
        groups, replicas = defaultdict(list), Counter[tuple[int, ...]]()
        for device, place in enumerate(self.places):
            others = (part for axis, part in enumerate(place) if axis not in across)
            groups[replicas[place], *others].append(device)
            replicas[place] += 1
        return list(groups.values())

    def sharding(self, axes: Axes, hlo_sharding: Any, op_sharding: Any) -> Any:
        """The `HloSharding` of an array, given that class of XLA's and its `OpSharding`."""
        tiles, devices = [self.count(axis) for axis in axes], range(len(self.places))
        replicas = len(devices) // int(np.prod(tiles))
        if replicas == len(devices):
            return hlo_sharding.replicate()
        proto = op_sharding()
        proto.type = op_sharding.Type.OTHER
        proto.replicate_on_last_tile_dim = replicas > 1
        proto.tile_assignment_dimensions = [*tiles, replicas] if replicas > 1 else tiles
        proto.tile_assignment_devices = sorted(
            devices, key=lambda device: [self.places[device][axis] for axis in axes if axis is not None]
        )
        return hlo_sharding.from_proto(proto)


def _parts(sharding: Any, dim: int) -> list[int]:
    """Each device's part of a dimension."""
    if not sharding.is_tiled():
        return []
    positions = np.argsort(sharding.tile_assignment_devices())
    return np.unravel_index(positions, sharding.tile_assignment_dimensions())[dim].tolist()


def _is_product(columns: Sequence[Sequence[int]]) -> bool:
    """Whether every combination of parts is held, by equally many devices."""
    holders = Counter(zip(*columns, strict=True))
    return len(holders) == np.prod([max(column) + 1 for column in columns]) and len({*holders.values()}) == 1

"""The CPU's kernels. They check the values of indices and offsets; callers check all the rest."""

from rowlane._index.cpu.bags import bag_dots, dense_gradient, sparse_gradient, sum_bags
from rowlane._index.cpu.results import allocate
from rowlane._index.cpu.rows import gather, scatter_add

__all__ = [
    "allocate",
    "bag_dots",
    "dense_gradient",
    "gather",
    "scatter_add",
    "sparse_gradient",
    "sum_bags",
]

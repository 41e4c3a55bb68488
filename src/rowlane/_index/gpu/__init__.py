"""The GPU's kernels, in Triton. They run on the current stream, and use no atomics.

They assert the values of indices and offsets on the device, and stay within their operands
whatever those are. Callers check all the rest.
"""

from rowlane._index.gpu.bags import bag_dots, dense_gradient, sparse_gradient, sum_bags
from rowlane._index.gpu.rows import allocate, gather, scatter_add

__all__ = [
    "allocate",
    "bag_dots",
    "dense_gradient",
    "gather",
    "scatter_add",
    "sparse_gradient",
    "sum_bags",
]

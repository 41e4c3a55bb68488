"""`raw`: a code is the value's own bits. It holds whatever no other codec can."""

from __future__ import annotations

import numpy as np

from rowlane._records.codecs.field import Field, require


class Raw(Field):
    codec = "raw"
    is_verbatim = True

    def check(self, dtype: np.dtype[np.generic]) -> None:
        require(self.width == 8 * dtype.itemsize, "width")
        require(len(self.table) == 0, "table")

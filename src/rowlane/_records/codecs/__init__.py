"""The codecs: ways to store a column's values as codes of a fixed width. `field.py` says how."""

from rowlane._records.codecs.dictionary import Dictionary
from rowlane._records.codecs.field import Field
from rowlane._records.codecs.frame import FrameOfReference
from rowlane._records.codecs.raw import Raw
from rowlane._records.codecs.scaled import Scaled

CODECS: dict[str, type[Field]] = {
    kind.codec: kind for kind in (Raw, FrameOfReference, Scaled, Dictionary)
}
"""By their saved names. They propose in this order, and the earlier one wins a tie."""

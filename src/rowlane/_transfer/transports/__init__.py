"""The connecting end of each transport. `stream.Link` is the seam, and the others extend it."""

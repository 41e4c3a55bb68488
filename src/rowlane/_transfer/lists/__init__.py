"""Lists of byte ranges: parsing, checking, compressing and choosing from them."""

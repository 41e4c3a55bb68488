"""One module for each kind of feature, which importing registers. `base` is the protocol."""

"""What `make gpu` runs: the tests and the timings that need a GPU or many cores."""

"""Order, ranks, resume and prefetch."""

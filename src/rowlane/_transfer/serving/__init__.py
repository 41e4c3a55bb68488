"""The side of an agent that others connect to."""

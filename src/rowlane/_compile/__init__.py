"""Compiling for the CPU: `@kernel`, intrinsics and vectors."""

"""The kernels that parse, validate and plan. Each encoding is one routine, with a `@rule`."""

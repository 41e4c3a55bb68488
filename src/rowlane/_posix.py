"""Imported first, so that a system without POSIX's calls gets a plain answer."""

try:
    import fcntl  # noqa: F401
except ImportError:
    raise ImportError("rowlane runs on Linux and macOS. On Windows, use WSL.") from None

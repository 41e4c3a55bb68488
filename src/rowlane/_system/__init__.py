"""The operating system: files, memory, threads and sockets."""

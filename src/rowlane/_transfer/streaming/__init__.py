"""Messages and data over a socket, or over a ring of shared memory beside one."""

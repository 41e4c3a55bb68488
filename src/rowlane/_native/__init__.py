"""What touches the machine: compilers, memory, files, threads and torch."""

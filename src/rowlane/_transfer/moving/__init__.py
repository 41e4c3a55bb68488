"""Moving the bytes of a list: within memory, to and from files, and through sockets."""

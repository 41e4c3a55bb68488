"""Reading packed rows by number, wherever they lie."""

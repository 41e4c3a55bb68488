"""The native functions that read Parquet. They trust nothing that a file says.

They call one another by address, so a process compiles and loads only those that its files need.
They work in whole vectors, so every buffer has `SLACK` bytes to spare beyond its end.
"""

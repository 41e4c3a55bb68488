"""The pack's format, below writing and reading: its file, its records and their codecs."""

"""Writing a pack: from fitted features and a table to a sealed file."""

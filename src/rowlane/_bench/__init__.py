"""What `rowlane bench` measures, and the data that it makes up."""

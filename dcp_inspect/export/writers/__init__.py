"""A writer for each format, and the copying that they share."""

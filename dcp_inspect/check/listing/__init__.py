"""The checks that need only the metadata and the list of files."""

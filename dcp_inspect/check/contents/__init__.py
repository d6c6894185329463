"""The checks that read what is in the files."""

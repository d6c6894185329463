"""Statistics and differences."""

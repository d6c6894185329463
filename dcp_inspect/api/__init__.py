"""Internal: the top-level functions. They only delegate."""

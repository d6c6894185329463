"""Internal: the objects that public calls return: a record, and the views that show it."""

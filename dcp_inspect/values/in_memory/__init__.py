"""State dicts that are in memory."""

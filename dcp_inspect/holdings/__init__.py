"""What one rank's state dict holds: the one walk over a live state dict, and its record."""

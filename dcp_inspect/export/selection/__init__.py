"""What goes into an export, and under which names."""

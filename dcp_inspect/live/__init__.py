"""Internal: whatever needs running ranks."""

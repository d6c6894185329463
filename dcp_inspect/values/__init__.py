"""The one way to a checkpoint's values."""

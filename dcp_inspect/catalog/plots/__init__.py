"""The figures of `Checkpoint.plot`."""

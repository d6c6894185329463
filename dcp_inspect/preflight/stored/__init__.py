"""The checkpoint side of a load: whether the reader can get at the bytes that are asked for."""

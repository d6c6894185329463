"""Bytes to one columnar index, and the containers that items are stored in."""

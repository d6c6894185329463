"""The interactive viewer: its browser code, and the data that is sent to it."""

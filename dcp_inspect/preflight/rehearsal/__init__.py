"""Let torch's own code judge a load, on stand-ins that have no data.

The analysis explains all faults at once, but knows only the situations that it has rules for. So
torch gets a veto. Three things hold throughout this folder:

- The user's objects are only looked at. Whatever is written to is a stand-in.
- Nothing from the checkpoint is unpickled, and no collective runs.
- A failure that may be the stand-in's fault is "not checked", and never a finding.
"""

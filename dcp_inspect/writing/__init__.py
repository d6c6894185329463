"""The pieces that put bytes on a disk or in a bucket, for `check`, `export` and `training`.

What is written: `pickling`, `archives` (torch.save zips), `dcp_metadata` and `seals`.
Where it goes: `folders` (files, locally or at a URL), `disks` (system calls), `destination` (an
export, which replaces nothing) and `commits` (a save, which may replace an earlier one).
"""

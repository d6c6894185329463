"""The pieces that put bytes on a disk. `check` and `export` build on them."""

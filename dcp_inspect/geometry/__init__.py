"""Boxes, meshes and placements, in pure numpy: no I/O and no torch.

`boxes`, `selection`, `mesh` and `placements` are used throughout the package. `reads` and `strided`
serve load plans. `grid`, `candidates`, `stages` and `inference` infer, in that order, which mesh
saved a checkpoint; `catalog/layouts.py` calls them.

Here a tensor has dimensions (`dim`), and a mesh has axes (`axis`).
"""

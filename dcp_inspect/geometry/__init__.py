"""Internal: boxes, meshes, placements and inference. Pure numpy, no I/O, no torch."""

"""The zip archive that `torch.save` writes.

Each item of a DCP checkpoint is such an archive: `archive` parses it, and `tensor_spec` reads the
tensor in its pickle. For checkpoints of whole `torch.save` files, `saved_file` reads a file,
`leaves` and `sharded` find its tensors and objects, and `collector` makes the index.
"""

"""Turn a checkpoint into another: safetensors files, a `torch.save` file or a DCP folder.

`run.py` has the order of things. `selection/` decides what is written and under which names, and
`hugging_face/` fits that to a model. `writers/` has a module for each format, and `report.py` the
result. The layer `writing` publishes the files.
"""

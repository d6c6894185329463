"""`like=`: an export that equals what transformers' `save_pretrained` would write.

`model_folder` has the steps, and calls the other modules.
"""

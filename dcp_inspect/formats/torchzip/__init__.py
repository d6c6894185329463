"""The archive that `torch.save` writes."""

"""The rename and the edits that would make a checkpoint fit its target."""

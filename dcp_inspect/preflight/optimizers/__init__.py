"""Whether saved optimizer state and options reach the parameters that they belong to."""

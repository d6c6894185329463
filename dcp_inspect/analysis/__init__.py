"""Internal: index in, frames and findings out."""

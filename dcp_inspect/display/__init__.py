"""Pages, frames, colours and the drawing that features share."""

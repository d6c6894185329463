"""The mesh viewer, as a widget and as a page."""

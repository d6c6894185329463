"""Static plots. Each is laid out in points as a `Drawing`, which `figure` hands to matplotlib."""

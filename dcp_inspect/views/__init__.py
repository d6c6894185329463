"""Internal: text, HTML, plots and widgets. They draw records and compute nothing."""

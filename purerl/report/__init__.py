"""What a run shows its user: progress, plots, video, loggers and the HTML report."""

"""What people look at: progress, plots, video and the HTML page."""

"""What people look at: progress and plots."""

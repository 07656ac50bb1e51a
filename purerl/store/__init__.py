"""What purerl stores on disk: run folders, checkpoints, exported policies and snapshots."""

"""Checks that results are correct and that runs survive being killed."""

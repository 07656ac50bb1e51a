"""Checks of users' functions against this project's own."""

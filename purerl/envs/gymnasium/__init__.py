"""Gymnasium support: running its environments, and presenting purerl's through its interface."""

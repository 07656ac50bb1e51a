"""Reads logged steps from files, puts them in order, and packs them for an agent."""

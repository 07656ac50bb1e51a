"""Atari games under the two published protocols, on envpool or on ale-py."""

"""The checks that every run makes on itself, and the findings that they give.

`run` and `report` use this package, and `doctor` builds on it.
"""

"""Installs the watchers. Python imports this file as it starts, in every process of the script."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).parent
sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
if (_theirs := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _theirs.loader:
    _theirs.loader.exec_module(importlib.util.module_from_spec(_theirs))
sys.path.append(str(_HERE.parents[3]))  # the doctor's own purerl, should none be installed
importlib.import_module("purerl.doctor.script.watchers.patches").install()

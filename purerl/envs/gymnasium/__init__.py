"""Any Gymnasium environment, stepped in this process or in subprocesses."""

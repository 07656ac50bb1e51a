"""One piece of work, as each library does it. A side's module imports only its own library."""

"""envpool, Gymnasium and in-JAX environments behind one interface, `Env`.

`registry.py` chooses the simulator for an id, and each simulator has a package of its own.
"""

import lazy_loader

# Names load on first use, so that a Gymnasium subprocess never imports JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Deep reinforcement learning as pure, jitted JAX functions."""

import lazy_loader

# `__init__.pyi` lists the names. Each loads on first use, so `purerl --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""High-resolution loss landscapes of PyTorch models.

Names are imported when they are first used, so that reading a store loads neither torch nor Ray.
`__init__.pyi` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Importing the libraries that a base install leaves out."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which could not be imported. In the pca_gpu checkout, run: pip install ".[{extra}]"'
        ) from error

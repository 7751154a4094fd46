"""Importing the libraries that a base install leaves out."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str, user: str = "This") -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{user} needs {module}, which could not be imported. "
            f'In the pca_gpu checkout, run: pip install ".[{extra}]"'
        ) from error

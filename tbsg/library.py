from tbsg_runtime.library.library import Library

__all__ = ["Library"]

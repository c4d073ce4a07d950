"""Turns a function that a routine defines with builtin.h into one of Python's own."""

import ctypes
import functools
from collections.abc import Callable

_API = "PyLong_AsLongLong", "PyBytes_AsString", "PyLong_FromLongLong", "PyEval_SaveThread", "PyEval_RestoreThread"
_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def address_of(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def builtin(library: ctypes.CDLL, symbol: str, bound: object = None) -> Callable[..., int]:
    """The function gets `bound` as its `self`, and keeps it alive."""
    library.kiln_bind_python((ctypes.c_void_p * len(_API))(*(address_of(ctypes.pythonapi, name) for name in _API)))
    function: Callable[..., int] = _new_function(
        ctypes.addressof(_definition(symbol, address_of(library, symbol))), bound, None
    )
    return function


@functools.cache  # A function points to its definition for as long as it lives.
def _definition(name: str, address: int) -> _MethodDefinition:
    return _MethodDefinition(name.encode(), address, _METH_FASTCALL, None)

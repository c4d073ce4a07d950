"""The C++ target: the emitter, its headers and the routines that generated code calls."""

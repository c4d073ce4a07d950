"""Every private torch API that the compiler uses, and every difference between torch versions."""

from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "disable_current_modes",
    "enable_python_dispatcher",
    "unset_fake_temporarily",
]

"""Sets up a process that judges programs."""

import logging

import torch

from torchkiln.torch_ext import compiler
from torchkiln.torch_ext.loops.ir import Kernel

from ..harness import use_target


def allocate_buffers_apart():
    """AddressSanitizer cannot see from one buffer of the arena into the next, so make each a tensor of its own."""
    plan_launches = compiler.plan_launches

    def plan_without_arena(program, steps, *args, **kwargs):
        written = (buffer for step in steps if isinstance(step, Kernel) for buffer in step.writes)
        for number, buffer in enumerate(written):
            buffer.tensor = buffer.tensor or f"apart{number}"
        return plan_launches(program, steps, *args, **kwargs)

    compiler.plan_launches = plan_without_arena


def prepare(no_arena, target):
    use_target(target)
    torch.set_num_threads(2)
    logging.disable(logging.ERROR)  # Torch logs each exception that tracing also raises.
    if no_arena:
        allocate_buffers_apart()

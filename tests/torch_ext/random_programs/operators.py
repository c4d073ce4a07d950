"""What programs are made of. The generator fills in the fields, and drops what eager refuses."""

from typing import NamedTuple

from .program import Trait

JUMPS, KINKED, ROUNDS, MULTIPLIES, SUMS, PICKS_ZERO, SEES_SIGN, WRITES = Trait


class Family(NamedTuple):
    weight: float
    traits: Trait
    templates: list[str]


def family(weight, traits, text):
    return Family(weight, traits, [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()])


_INDEX = "{index} % {x}.shape[{d}]"
_INDICES = "{indices} % {x}.shape[{d}]"
_DISTINCT = "(torch.arange({x}.shape[{d}]) + {k}).flip(0) % {x}.shape[{d}]"  # Eager leaves colliding writes undefined.

VIEWS = family(16, Trait.NONE, """
    {x}.permute({order}); {x}.transpose({d}, {e}); {x}.mT; {x}.unsqueeze({d}); {x}.squeeze(); {x}.squeeze({d})
    {x}[{slices}]; {x}[{slices}]; {x}[{slices}]; {x}.select({d}, {k} - 2); {x}.narrow({d}, 1, {x}.shape[{d}] - 1)
    {x}.flatten(); {x}.flatten({d}); {x}.reshape({regrouped}); {x}.reshape({regrouped}); {x}.reshape({x}.shape[::-1])
    {x}.unsqueeze(-1).expand(*{x}.shape, {k}); {x}.expand({k}, *{x}.shape); {x}.diagonal({k} - 2, {d}, {e})
    {x}.unfold({d}, {k}, {j}); {x}.chunk({k}, {d})[-1]; {x}.split({k} + 2, {d})[0]; {x}.view_as({x}); {x}.detach()
""")  # fmt: skip

FAMILIES = [
    VIEWS,
    family(10, Trait.NONE, """
        {x}.clone(); {x}.contiguous(); {x}.flip({dims}); {x}.roll({k} - 3, {d}); {x}.roll({k}); {x}.tril({k} - 2)
        {x}.triu({k} - 2); {x}.repeat({repeats}); {x}.repeat_interleave({k}, {d}); torch.cat([{x}, {like}], {d})
        torch.cat([{like}, {x}[{slices}], {x}], {d}); torch.cat([{x}, {x}.narrow({d}, 0, 1), {same}], {d})
        torch.stack([{x}, {like}], {d}); torch.stack([{x}, {same}, {x}], -1); F.pad({x}, {pads}, value={c})
        F.pad({x}, {pads}); F.pad({x}, {pads}, 'reflect'); F.pad({x}, {pads}, 'replicate')
        F.pad({x}, {pads}, 'circular')
        {x}.slice_scatter({same}.narrow({d}, 0, 1), {d}, 1, 2); {x}.select_scatter({same}.select({d}, 0), {d}, -1)
        F.interpolate({x}, scale_factor=2.0); F.pixel_shuffle({x}, 2); torch.diag_embed({x}[..., :5])
        {x}.contiguous(memory_format=torch.channels_last)
    """),
    family(14, Trait.NONE, """
        {x} + {y}; {x} - {y}; {x} + {y}; {x} + {c}; {c} - {x}; -{x}; {x} * {c}; {x} / 4; {x} / 3; {x} * 1; {x} + 0
        torch.add({x}, {y}, alpha=2); torch.where({mask}, {x}, {y}); torch.where({mask}, {x}, {c})
        {x}.masked_fill({mask}, {c}); {x} + torch.arange({x}.shape[-1]); torch.full_like({x}, {c}) - {x}
        {x} + {x}.shape[{d}]; {x} + torch.tensor({c}); torch.zeros_like({x}); {x}.new_ones({x}.shape[-1:])
    """),
    # One value read at two places, which is what makes a fusion unsafe.
    family(9, Trait.NONE, """
        {x} + {x}.flip({dims}); {x} - {x}.roll({k}, {d}); {x}.diff(dim={d}); {x} + {x}.transpose({d}, {e})
        {x} - {x}.narrow({d}, 0, 1); {x} + {x}.reshape({x}.shape[::-1]).permute({backwards})
        {x}.unsqueeze({d}) - {x}.unsqueeze({e}); {x}[..., :-1:2] + {x}[..., 1::2]; {x} + {x}.flatten()[-1]
        torch.stack({x}.chunk(2, {d})[::-1], {e}); {x} + F.pad({x}, (1, -1)); {x} + {same}.flip({d})
        {x}.contiguous().flatten().clone().as_strided((2, {k}), ({j}, 1), 1)
    """),
    family(5, SUMS, """
        {x}.sum({d}, True) + {x}.sum({e}, True); {x} + {x}.sum({d}); {x} - {x}.sum({d}, True).flip({e})
        {x}.reshape({regrouped}).sum(-1).sum(0) + {x}; {x}.cumsum({d}) - {x}.flip({d}); {x}.unfold({d}, {k}, 2).sum(-1)
        {x}.reshape({regrouped}).cumsum(1).reshape({x}.shape) + {x}; torch.cat([{x}, {x}.sum({d}, True)], {d})
    """),
    family(5, MULTIPLIES, "{x} * {y}; {x} * {y}; {x} * {x}; {x} ** 2; torch.addcmul({x}, {y}, {z})"),
    family(6, Trait.NONE, "{x}.to({floating}); {x}.to({floating}); {x}.to({floating}).to({floating})"),
    family(4, JUMPS, "{x}.bool(); {integer}.to({dtype}); {x}.nan_to_num(0, 0, 0).clamp(0, 100).to({dtype})"),
    family(4, KINKED | PICKS_ZERO, """
        {x}.relu(); {x}.abs(); {x}.clamp(-1, 2); {x}.clamp(min={y}); torch.maximum({x}, {y}); torch.minimum({x}, {y})
        F.leaky_relu({x}, 0.5); F.hardtanh({x})
    """),
    family(7, JUMPS, """
        {x} > {y}; {x} <= {c}; {x} == {y}; {x} != {c}; {x}.isnan(); {x}.isinf(); {x}.floor(); {x}.round(); {x}.trunc()
        {x}.sign(); {x} & {y}; {x} | {y}; {x} ^ {y}; ~{x}; {x} << {k}; {x} >> {k}; {x}.logical_not()
        torch.logical_and({x}, {y}); {x}.nan_to_num(1, 2, -2); torch.where({x} > {y}, {x}, {z})
    """),
    # No divisor is -1: eager traps on the lowest integer.
    family(2, JUMPS | PICKS_ZERO, """
        {x} // {k}; {x} % (-1 - {k}); {x}.fmod({k}); {x}.div(-1 - {k}, rounding_mode='trunc')
        {integer} // ({integer} * 4 + 1); {integer} % (({y} << 2) + 1)
    """),
    family(2, JUMPS | SEES_SIGN, """
        {x} / {y}; 2 / {x}; {x}.copysign({y}.nan_to_num(1, 1, -1)); {x}.nan_to_num(1, 1, -1).signbit()
    """),
    family(5, ROUNDS, "{x}.tanh(); {x}.sigmoid(); {x}.erf(); {x}.sin(); {x}.atan(); F.softplus({x})"),
    family(3, ROUNDS | JUMPS, """
        {x}.exp(); {x}.log(); {x}.sqrt(); {x}.abs().log1p(); F.silu({x}); F.gelu({x}.clamp(-9, 9))
    """),
    family(10, SUMS, """
        {x}.sum(); {x}.sum({dims}, keepdim={flag}); {x}.sum({d}); {x}.mean({dims}, keepdim={flag}); {x}.cumsum({d})
        {x} - {x}.sum({dims}, keepdim=True); {x}.sum({d}, dtype={floating}); {x}.sum({d}, keepdim=True) + {y}
    """),
    family(4, KINKED | PICKS_ZERO, """
        {x}.amax({dims}, {flag}); {x}.amin({dims}, {flag}); {x}.max(); {x}.max({d}, {flag})[0]
        {x} - {x}.amax({dims}, True)
    """),
    family(5, JUMPS | PICKS_ZERO, """
        {x}.argmax(); {x}.argmax({d}, {flag}); {x}.argmin({d}); {x}.min({d})[1]; {x}.any({d}); {x}.all({dims}, {flag})
        {x}.sign().prod({d}); {x}.sign().cumprod({d}); {integer}.prod(); {integer}.cumprod({d}); {x}.count_nonzero({d})
    """),
    family(3, ROUNDS | MULTIPLIES, """
        {x}.softmax({d}); {x}.softmax(-1); {x}.log_softmax({d}); {x}.logsumexp({dims}, {flag})
    """),
    family(4, ROUNDS | JUMPS | SUMS, """
        {x}.var({dims}, keepdim={flag}); {x}.std({d}, correction=0); torch.linalg.vector_norm({x}, 2, {dims})
        F.layer_norm({x}, {x}.shape[-1:], {row}, eps=0.5); F.layer_norm({x}, {x}.shape[-2:], eps=0.5)
        F.rms_norm({x}, {x}.shape[-1:], {row}, 0.5); F.group_norm({x}, 1, eps=0.5)
        F.batch_norm({x}, None, None, training=True, eps=0.5)
    """),
    family(6, SUMS | MULTIPLIES, """
        {x} @ {matrix}; {x} @ {row}; {x} @ {same}.mT; {x}.mT @ {x}; F.linear({x}, {matrix}.t())
        F.linear({x}, {matrix}.t(), {matrix}[0]); {x} @ {matrix} + {x}[..., :1]; {matrix}.t() @ {x}.mT
        ({x} @ {matrix}).mT.contiguous(); ({x} @ {matrix} + 1).reshape({x}.shape[0], -1).flip(0) * 2
        torch.addmm({matrix}[:1], {x}, {matrix}, beta={k} - 1, alpha=2); ({x} @ {same}.mT).tril() - ({same} @ {x}.mT).mT
    """),
    family(1, SUMS | MULTIPLIES | JUMPS, """
        F.conv2d({x}, {filters}, None, {j}, 1); F.conv1d({x}, {filters}[..., 0], padding=1)
    """),
    family(2, ROUNDS | JUMPS | SUMS | MULTIPLIES, """
        F.scaled_dot_product_attention({rows}.nan_to_num(0, 1, -1), {same}.nan_to_num(0, 1, -1), {x}, is_causal={hides})
        F.interpolate({x}, (5, 7), mode='bilinear')
        F.cross_entropy({x}, {indices}[:, 0] % {x}.shape[1]); F.normalize({x}, dim={d}, eps=0.5); F.glu({x}, {d})
    """),
    family(2, JUMPS | PICKS_ZERO, """
        F.max_pool2d({x}, {k}, {j}, ceil_mode={flag}); F.max_pool2d({x}, 3, {j}, 1); F.max_pool1d({x}, {k}, {j})
        F.max_pool2d({x}, 2, return_indices=True)[1]
    """),
    family(2, SUMS, """
        F.avg_pool2d({x}, {k}, {j}, ceil_mode={flag}); F.avg_pool2d({x}, 3, {j}, 1, count_include_pad={flag})
        F.adaptive_avg_pool2d({x}, ({k}, {j}))
    """),
    family(7, Trait.NONE, f"""
        {{x}}.index_select({{d}}, {_INDEX}); {{x}}.gather({{d}}, {_INDICES}); {{x}}[{{index}} % {{x}}.shape[0] - 1]
        {{x}}[..., {{index}} % {{x}}.shape[-1]]; {{x}}[{{index}} % {{x}}.shape[0], ..., {{index}} % {{x}}.shape[-1]]
        F.embedding({{index}} % {{x}}.shape[0], {{x}}); {{x}}.scatter({{d}}, {_INDICES}, {{c}})
        {{x}}.index_copy({{d}}, {_DISTINCT}, {{same}}); {{x}}.index_fill({{d}}, {_INDEX}, {{c}})
        {{x}}.index_put(({{index}} % {{x}}.shape[0],), {{x}}.new_ones(()))
    """),
    family(3, SUMS | JUMPS, f"""
        {{x}}.scatter_add({{d}}, {_INDICES}, {{same}}); {{x}}.scatter_reduce({{d}}, {_INDICES}, {{same}}, 'amax')
        {{x}}.index_add({{d}}, torch.arange({{x}}.shape[{{d}}]) // {{k}}, {{same}})
        {{x}}.index_put((torch.arange({{x}}.shape[0]) // {{k}},), {{same}}, accumulate=True)
    """),
    # These are left to ATen.
    family(3, JUMPS | PICKS_ZERO, """
        {x}.sort(dim={d}, stable=True)[0]; {x}.argsort(dim={d}, stable=True); {x}.cummax({d})[0]
    """),
    family(10, WRITES | JUMPS, f"""
        {{x}}.add_({{y}}); {{x}}.mul_({{c}}); {{x}}.copy_({{y}}); {{x}}.fill_({{c}}); {{x}}.zero_(); {{x}}.neg_()
        {{x}}[{{slices}}].add_(1); {{x}}[{{slices}}].zero_(); {{x}}.select({{d}}, -1).mul_(2)
        {{x}}.mT.sub_({{row}}[:1])
        {{x}}.copy_({{x}}.flip({{dims}})); {{x}}.add_({{x}}.roll(1, {{d}})); {{x}}.copy_({{x}}.mT.clone())
        {{x}}.masked_fill_({{mask}}, {{c}}); {{x}}.diagonal(0, {{d}}, {{e}}).fill_({{c}}); {{x}}.copy_({{same}})
        {{x}}.index_copy_({{d}}, {_DISTINCT}, {{same}}); {{x}}.scatter_({{d}}, {_INDICES}, {{c}})
        {{x}}[1:].copy_({{x}}[:-1].clone()); {{x}}.index_put_(({{mask}},), {{x}}.new_ones(()))
    """),
    # Small parts, which are updated in place.
    family(5, WRITES | JUMPS, """
        {x}.select({d}, 0).copy_({x}.select({d}, -1).clone()); {x}.select({d}, 1).add_({x}.select({d}, 0) * 2)
        {x}.narrow({d}, 1, 1).copy_({same}.narrow({d}, 0, 1)); {x}[..., ::5].add_(1); {x}[-1:].copy_({x}[-1:].flip(-1))
    """),
    family(2, WRITES | JUMPS | SUMS, f"""
        {{x}}.sub_({{x}}.amax({{dims}}, True)); {{x}}.cumsum_({{d}}); {{x}}.scatter_add_({{d}}, {_INDICES}, {{same}})
        {{x}}.relu_(); {{x}}.add_({{x}}.sum({{d}}, True))
    """),
]  # fmt: skip

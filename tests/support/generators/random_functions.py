"""The named functions that are exact on small whole numbers, for the generators of random programs."""

import random

#: Each takes `{i}`, an int32, or `{f}`, a float32 that is not 0, and gives a whole number within the bound.
_FORMS = {
    "T.sign({i})": 1,
    "T.sign({f})": 1,
    "T.popcount({i})": 32,
    "T.clz({i})": 32,
    "T.ctz({i})": 32,
    "({i} % 5 - 2) ** 3": 8,
    "(-2) ** ({i} % 6 - 1)": 16,
    "2 ** ({i} % 5)": 16,
    "T.q_multiply_shift({i} % 64, 1518500250, 31, -1)": 32,
    'T.reinterpret("int32", {f}) >> 26': 32,
    'T.reinterpret("float32", ({i} % 4 + 127) << 23)': 8,
    "T.copysign(3.0, {f})": 3,
    "T.ldexp(3.0, {i} % 4)": 24,
    "T.floor(T.nextafter(T.float32(2), {f}))": 2,
}


def perhaps_in_function(value, bound):
    """`value`, or at times a function of it of the type DTYPE, with its bound. It leaves a seed's other draws alone."""
    rng = random.Random(value)
    if rng.random() > 0.08:
        return value, bound
    form = rng.choice(list(_FORMS))
    text = form.format(i=f'T.Cast("int32", {value})', f=f'(T.Cast("float32", {value}) + 0.5)')
    return f'T.Cast("DTYPE", {text})', max(bound, _FORMS[form])

"""Random graphs of stages, as in imaging and machine learning. Each function writes one, and gives its results."""

import itertools
import math


def _axes(tensor):
    return dict(zip("ijlq", tensor.shape, strict=False))


def _bordered(w, tensor, indices, rule):
    """A load whose subscripts may lie up to two elements outside."""
    pairs = list(zip(indices, tensor.shape, strict=True))
    moved = [(index, n) for index, n in pairs if not index.isidentifier()]
    if rule == "zero" and moved:
        inside = " and ".join(f"0 <= {index} and {index} < {n}" for index, n in moved)
        return f"T.if_then_else({inside}, {tensor[indices]}, {w.number(0)})"
    forms = {"clamp": "T.max(T.min({0}, {1} - 1), 0)", "wrap": "({0}) % {1}"}
    forms["mirror"] = "T.max(T.min(T.max({0}, -({0})), 2 * {1} - 2 - ({0})), 0)"
    form = forms.get(rule, "{0}")
    if rule == "mirror" and not all(isinstance(n, int) and n > 3 for _, n in moved):
        form = forms["clamp"]
    return tensor[[index if index.isidentifier() else form.format(index, n) for index, n in pairs]]


def _stencil(w, source, rule):
    """Under the rule "valid" the result is smaller, which needs a constant extent or a margin."""
    axes, rng = _axes(source), w.rng
    along = rng.sample(list(axes)[:2], rng.randint(1, min(len(axes), 2)))
    if rule == "valid" and all(eval(str(axes[x]), dict.fromkeys(w.symbols, 0)) >= 2 for x in along):
        axes, back = axes | {x: w.extent(f"{axes[x]} - 2") for x in along}, 0
    else:
        rule, back = "clamp" if rule == "valid" else rule, 1
    if w.chance(0.35):
        terms = {f"r{x}": 3 for x in along}
        value = _bordered(w, source, [f"{x} + r{x} - {back}" if x in along else x for x in axes], rule)
        if w.chance(0.3):
            return w.reduce(axes, terms, value, source.bound, "max")
        return w.reduce(axes, terms, f"{value} * {w.tensor(*terms.values())[list(terms)]}", 3 * source.bound)
    offsets = list(itertools.product(range(3), repeat=len(along)))
    taps = [dict(zip(along, each, strict=True)) for each in rng.sample(offsets, rng.randint(2, min(len(offsets), 5)))]
    loads = [_bordered(w, source, [f"{x} + {tap[x] - back}" if x in tap else x for x in axes], rule) for tap in taps]
    value = " + ".join(f"{load} * {w.number(rng.choice([1, 2, -1]))}" for load in loads)
    return w.compute(axes, value, 2 * len(loads) * source.bound)


def _resampled(w, source):
    axes = _axes(source)
    along = w.rng.sample(list(axes)[:2], w.rng.randint(1, min(len(axes), 2)))
    if math.prod(map(w.most, source.shape)) < 500 and w.chance(0.6):
        near, far = ([form.format(x) if x in along else x for x in axes] for form in ("{} // 2", "({} + 1) // 2"))
        value = f"{source[near]} - {_bordered(w, source, far, 'clamp')}"
        return w.compute(axes | {x: w.extent(f"{axes[x]} * 2") for x in along}, value, 2 * source.bound)
    loads = (source[[f"{x} * 2 + {n}" if x in along else x for x in axes]] for n in (0, 1))
    return w.compute(axes | {x: w.extent(f"{axes[x]} // 2") for x in along}, " - ".join(loads), 2 * source.bound)


def _normalized(w, source):
    """Each element less a sum or a maximum along one axis."""
    axes = _axes(source)
    gone = w.rng.choice([*axes, list(axes)[-1]])
    kept = {name: extent for name, extent in axes.items() if name != gone}
    total = w.reduce(kept, {gone: axes[gone]}, source[list(axes)], source.bound, w.rng.choice(["+", "max"]))
    return w.compute(axes, f"{source[list(axes)]} - {total[list(kept)]}", source.bound + total.bound)


def stencil_pipeline(w):
    shape = [w.size(12, 19, 24, 33, 40), w.size(7, 16, 21, 35), *[3] * w.chance(0.15)]
    shape = [w.size(90, 200, 515)] if w.chance(0.1) else shape
    rule = w.rng.choice(["valid", "valid", "valid", "clamp", "clamp", "zero", "mirror", "wrap"])
    stages = [w.tensor(*(w.extent(f"{n} + {4 * (rule == 'valid')}") for n in shape))]
    for _ in range(w.rng.randint(2, 5)):
        last, roll = stages[-1], w.rng.random()
        axes = _axes(last)
        if roll < 0.65:
            stages.append(_stencil(w, last, rule))
        elif roll < 0.8:
            other = w.rng.choice(stages)
            load = _bordered(w, other, [f"{x} + 0" for x in axes], "zero") if other.shape != last.shape else None
            value = f"{last[list(axes)]} * {load or other[list(axes)]}"
            stages.append(w.compute(axes, value, last.bound * other.bound))
        elif roll < 0.85:
            stages.append(w.compute(dict(reversed(axes.items())), f"-{last[list(axes)]}", last.bound))
        else:
            stages.append(w.rng.choice([_resampled, _normalized])(w, last))
    return stages[-1:]


def _epilogue(w, source):
    axes = _axes(source)
    own = w.rng.sample(list(axes), w.rng.choice([min(len(axes), 1), len(axes)]))
    bias = w.tensor(*(axes[x] for x in own))
    return w.compute(axes, f"T.max({source[list(axes)]} + {bias[own]}, {w.number(-2)})", source.bound + 3)


def attention(w):
    heads = {"h": w.size(2, 3)} if w.chance(0.4) else {}
    rows, depth = w.size(1, 13, 24, 33) if heads else w.size(20, 33, 48), w.size(4, 10, 12)
    columns = rows if rows != 1 and w.chance(0.7) else w.size(17, 40)
    h, square, row = list(heads), heads | {"i": rows, "j": columns}, heads | {"i": rows}
    q, k, v = (w.tensor(*heads.values(), n, depth) for n in (rows, columns, columns))
    scores = w.reduce(square, {"d": depth}, f"{q[[*h, 'i', 'd']]} * {k[[*h, 'j', 'd']]}", 9)
    at = [*h, "i", "j"]
    masks = ["j <= i", "j <= i", "j < i + 3 and i < j + 5", "i <= j", "T.abs(i - j) < 4", "i // 8 == j // 8", None]
    if mask := w.rng.choice(masks):
        choice = w.rng.choice(["T.if_then_else", "T.Select"])
        scores = w.compute(square, f"{choice}({mask}, {scores[at]}, {w.number(-5)})", scores.bound)
    top = w.reduce(row, {"j": columns}, scores[at], scores.bound, "max")
    weights = w.compute(square, f"{scores[at]} - {top[list(row)]}", w.rng.choice([math.inf, 2 * top.bound]))
    total = w.reduce(row, {"j": columns}, weights[at], weights.bound)
    mixed = w.reduce(row | {"d": depth}, {"j": columns}, f"{weights[at]} * {v[[*h, 'j', 'd']]}", 3 * weights.bound)
    return [w.compute(row | {"d": depth}, f"{mixed[[*row, 'd']]} - {total[list(row)]}", mixed.bound + total.bound)]


def _convolved(w, source, order, filters):
    """`order` names the axes of `source`: "cyx" or "yxc"."""
    rng, sizes = w.rng, dict(zip(order, source.shape, strict=True))
    spread, taps = rng.choice([1, 1, 2, 2, 3]) if w.most(sizes["y"]) < 8 else 1, rng.choice([1, 2, 3, 3])
    taps = max(taps, spread + w.chance(0.5)) if spread > 1 else taps
    stride, before = rng.choice([1, 1, 2]) if spread == 1 else 1, rng.randint(0, taps - 1)
    wide = sizes | {x: w.extent(f"{sizes[x]} * {spread} + {taps - 1}") for x in "yx"}
    if taps > 1:
        tests = [f"{before} <= {x} and {x} < {sizes[x]} * {spread} + {before}" for x in "yx"]
        tests += [f"({x} - {before}) % {spread} == 0" for x in "yx" if spread > 1]
        load = source[[x if x == "c" else f"({x} - {before}) // {spread}" for x in order]]
        source = w.compute(wide, f"T.if_then_else({' and '.join(tests)}, {load}, {w.number(0)})", source.bound)
    axes = sizes | {x: w.extent(f"({sizes[x]} * {spread} + {stride - 1}) // {stride}") for x in "yx"}
    terms, channel = {"ry": taps, "rx": taps}, "c"
    if not w.chance(0.2):
        terms, channel = {"k": sizes["c"]} | terms if order[0] == "c" else terms | {"k": sizes["c"]}, "k"
        axes["c"] = filters
    load = source[[channel if x == "c" else f"{x} * {stride} + r{x}" for x in order]]
    layout = ["c", *terms] if w.chance(0.5) else [*terms, "c"]
    weights = w.tensor(*((axes | terms)[x] for x in layout))
    flipped = [f"{taps - 1} - {x}" if x[0] == "r" and spread > 1 else x for x in layout]
    return w.reduce(axes, terms, f"{load} * {weights[flipped]}", 3 * source.bound)


def convolution(w):
    order = w.rng.choice(["cyx", "yxc"])
    sizes = {"c": w.size(1, 3, 4), "y": w.size(3, 4, 9), "x": w.size(3, 5, 7)}
    result = _convolved(w, w.tensor(*(sizes[x] for x in order)), order, w.size(4, 8, 17))
    result = _epilogue(w, result) if w.chance(0.7) else result
    return [_convolved(w, result, order, 2) if math.prod(map(w.most, result.shape)) < 300 else result]


def layers(w):
    """Matrix products in a chain. The first may read bytes, 16-bit floats, or one matrix twice."""
    rows, depth = w.size(1, 4, 13, 30), w.size(8, 12, 20, 37)
    types = w.rng.choice(
        [(None, None)] * 5 + [("uint8", "int8"), ("int8", "int8"), (None, "float16"), (None, "bfloat16")]
    )
    w.dtype = "int32" if types[0] else w.dtype
    last = w.tensor(rows, depth, dtype=types[0])
    for number in range(w.rng.choice([1, 1, 2])):
        columns, depth, order = w.size(1, 10, 16, 35), last.shape[1], w.rng.choice(["jk", "kj"])
        sizes = {"i": rows, "j": columns, "k": depth}
        weights = w.tensor(*(sizes[x] for x in order), dtype=types[1])
        if not number and w.chance(0.15):
            weights, order, columns = last, "jk", rows
        value = " * ".join(f'T.Cast("{w.dtype}", {load})' for load in (last["i", "k"], weights[list(order)]))
        last = w.reduce({"i": rows, "j": columns}, {"k": depth}, value, 3 * last.bound)
        for stage in w.rng.sample([_epilogue, _epilogue, _normalized], w.rng.randint(0, 2)):
            last = stage(w, last)
    return [last]


def einsum(w):
    count = w.rng.randint(2, 5)
    choices = {2: (1, 9, 50, 130), 3: (2, 7, 16, 33), 4: (3, 5, 8, 17), 5: (2, 4, 7, 9)}[count]
    sizes = {name: w.size(*choices) for name in "ijlqr"[:count]}
    operands = [w.rng.sample(list(sizes), w.rng.randint(1, min(count, 3))) for _ in range(w.rng.choice([1, 2, 3, 4]))]
    used = [name for name in sizes if any(name in each for each in operands)]
    axes = {name: sizes[name] for name in w.rng.sample(used, w.rng.randint(0, min(len(used), 3)))}
    value = " * ".join(w.tensor(*(sizes[x] for x in each))[each] for each in operands)
    terms, bound = {name: sizes[name] for name in used if name not in axes}, 3 ** len(operands)
    result = w.reduce(axes, terms, value, bound) if terms else w.compute(axes, value, bound)
    return [_epilogue(w, result) if w.chance(0.3) else result]


def long_reduction(w):
    """Few results of many terms: a sum, a maximum, or the first largest term and its place."""
    axes, terms = {"i": w.size(1, 2, 3, 5)} if w.chance(0.6) else {}, {"k": w.size(300, 1024, 2500)}
    at = w.rng.sample([*axes, "k"], len(axes) + 1)
    a, b = (w.tensor(*((axes | terms)[x] for x in at)) for _ in range(2))
    value = f"{a[at]} * {b[at]}"
    if w.chance(0.6):
        return [w.reduce(axes, terms, value, 9, w.rng.choice(["+", "+", "max"]))]
    place, best = w.tensor(*axes.values(), dtype="int32"), w.temporary(*axes.values())
    index, top, k = place[list(axes)], best[list(axes)], 'T.Cast("int32", k)'
    keeps = w.rng.choice([f"{top} >= {value}", f"{top} > {value} or {top} == {value} and {index} < {k}"])
    update = f"x = T.Select({keeps}, {index}, {k}); y = T.max({top}, {value}); {index} = x; {top} = y"
    w.nest(axes, update, terms, f"{index} = -1; {top} = {w.number(-99)}")
    return [place]

"""Random nests whose iterations depend on each other, or on data. Each function writes one, and gives its results."""

import numpy as np


def _sum_of_taps(w, tensors, indices, reach):
    """Loads around `indices`, at most `reach` away along each axis."""
    shifted = ([f"{index} + {w.rng.randint(-reach, reach)}" for index in indices] for _ in range(w.rng.randint(2, 4)))
    return " - ".join(w.rng.choice(tensors)[each] for each in shifted)


def _kept_small(w, value):
    """Integers may wrap around, since that does not depend on the order of a sum."""
    return value if w.dtype.startswith("int") else w.folded(value)


def time_loop(w):
    rng, reach = w.rng, w.rng.choice([1, 1, 2])
    choices = rng.choice([[(300, 700)], *[[(20, 33, 50), (6, 11, 17)]] * 3, [(9, 14), (5, 36), (3, 4)]])
    axes = {name: w.size(*each) for name, each in zip("ijq", choices, strict=False)}
    shape = [w.extent(f"{n} + {2 * reach}") for n in axes.values()]
    fields = [w.tensor(*shape) for _ in range(rng.choice([2, 2, 3]))]
    inner = [f"{x} + {reach}" for x in axes]
    if w.chance(0.3):
        fields[1] = w.compute(dict(zip(axes, shape, strict=True)), fields[0][list(axes)], 3)
    w.enter(f"for t in range({w.size(2, 3, 5, 8)}):")
    for target in fields:
        others = [field for field in fields if field is not target]
        if len(axes) > 1 and w.chance(0.15):
            border = dict(list(axes.items())[1:])
            w.nest(border, f"{target[[rng.choice([0, reach]), *inner[1:]]]} = {others[0][[reach, *inner[1:]]]}")
        if w.chance(0.2):
            clamped = [
                f"T.max(T.min({x} + {rng.randint(-1, 1)}, {n} - 1), 0)" for x, n in zip(axes, shape, strict=True)
            ]
            value = _kept_small(w, f"{others[0][clamped]} - {others[-1][list(axes)]} * {w.number(2)}")
            w.nest(dict(zip(axes, shape, strict=True)), f"{target[list(axes)]} = {value}")
        else:
            value = _sum_of_taps(w, others, inner, reach) + f" + {target[inner]}" * w.chance(0.5)
            w.nest(axes, f"{target[inner]} = {_kept_small(w, value)}")
    return fields[:1]


def wavefront(w):
    """An element needs the one before it and some of the row above, and perhaps old values further on."""
    w.dtype = w.rng.choice(["int32", w.dtype])
    axes = {"i": w.size(7, 26, 50), "j": w.size(9, 70, 150)}
    tables = [w.tensor(*(w.extent(f"{n} + 4") for n in axes.values())) for _ in range(w.rng.choice([1, 1, 2]))]
    if w.most(axes["i"]) * w.most(axes["j"]) < 2000 and w.chance(0.5):
        w.enter("for t in range(2):")
    stores = []
    for table in tables:
        taps = [(0, -1), (-1, w.rng.choice([0, 0, -1, 1, 2])), (w.rng.randint(-2, 1), w.rng.randint(-2, 1))]
        left, up, other = (w.rng.choice(tables)[f"i + {2 + a}", f"j + {2 + b}"] for a, b in taps)
        cost = w.tensor(*axes.values())["i", "j"]
        forms = [
            _kept_small(w, f"{left} * {w.number(3)} - {up} + {other}"),
            f"T.min(T.min({left}, {up}), {other}) + {cost}",
        ]
        stores.append(f"{table['i + 2', 'j + 2']} = {w.rng.choice(forms)}")
    w.nest(axes, "; ".join(stores))
    return tables


def solver(w):
    """Triangular solvers and factorizations, with a fold in place of each division."""
    n, m = w.size(9, 17, 24, 30), w.size(5, 18)
    a, b, x = w.tensor(n, n), w.tensor(n, m), w.tensor(n)
    A, B, X, fold = a.name, b.name, x.name, w.folded
    forward = f"""
        for i in range({n}):
            for j in range(i):
                {X}[i] = {X}[i] - {A}[i, j] * {X}[j]
            {X}[i] = {fold(f"{X}[i] + {A}[i, i]")}"""
    backward = f"""
        for i in range({n}):
            for j in range({n} - i, {n}):
                {X}[{n} - 1 - i] = {X}[{n} - 1 - i] - {A}[{n} - 1 - i, j] * {X}[j]
            {X}[{n} - 1 - i] = {fold(f"{X}[{n} - 1 - i]")}"""
    many_sides = f"""
        for i, c in T.grid({n}, {m}):
            for k in range(i):
                {B}[i, c] = {B}[i, c] - {A}[i, k] * {B}[k, c]
            {B}[i, c] = {fold(f"{B}[i, c]")}"""
    cholesky = f"""
        for i in range({n}):
            for j in range(i + 1):
                for k in range(j):
                    {A}[i, j] = {A}[i, j] - {A}[i, k] * {A}[j, k]
                {A}[i, j] = {fold(f"{A}[i, j] + {A}[j, j] * {w.number(2)}")}"""
    lu = f"""
        for i in range({n}):
            for j in range(i):
                for k in range(j):
                    {A}[i, j] = {A}[i, j] - {A}[i, k] * {A}[k, j]
                {A}[i, j] = {fold(f"{A}[i, j] + {A}[j, j]")}
            for j in range(i, {n}):
                for k in range(i):
                    {A}[i, j] = {A}[i, j] - {A}[i, k] * {A}[k, j]
                {A}[i, j] = {fold(f"{A}[i, j]")}"""
    elimination = f"""
        for k in range({n}):
            for i in range(k + 1, {n}):
                {A}[i, k] = {fold(f"{A}[i, k] + {A}[k, k]")}
                for j in range(k + 1, {n}):
                    {A}[i, j] = {fold(f"{A}[i, j] - {A}[i, k] * {A}[k, j]")}"""
    paths = f"""
        for k, i, j in T.grid({n}, {n}, {n}):
            {A}[i, j] = {_kept_small(w, f"T.min({A}[i, j], {A}[i, k] + {A}[k, j])")}"""
    w.write(w.rng.choice([forward, backward, many_sides, cholesky, lu, elimination, paths]))
    return [a, b, x]


def shared_loops(w):
    """Statements that share their outer loops, over triangles and boxes, with temporaries that each turn reuses."""
    n, m = w.size(8, 19, 33), w.size(6, 16, 20)
    a, b, c, x, y = w.tensor(n, m), w.tensor(m, m), w.tensor(n, n), w.tensor(m), w.tensor(m)
    row, scalar = w.temporary(m), w.temporary(1)
    A, B, C, X, Y, R, S, zero = *(each.name for each in (a, b, c, x, y, row, scalar)), w.number(0)
    triangle = w.rng.choice(["i + 1", "i", f"i, {n}", f"T.max(i - 3, 0), T.min(i + 4, {n})"])
    rank_update = f"""
        for i in range({n}):
            for j in range({triangle}):
                {C}[i, j] = {C}[i, j] * {w.number(2)}
            for k in range({m}):
                for j in range({triangle}):
                    {C}[i, j] = {C}[i, j] + {A}[i, k] * {A}[j, k]"""
    mirrored = f"""
        for i in range({n}):
            for j in range({triangle}):
                {C}[i, j] = {zero}
                for k in range({m}):
                    {C}[i, j] = {C}[i, j] + {A}[i, k] * {A}[j, k]
                {C}[j, i] = {C}[i, j]"""
    there_and_back = f"""
        for i in range({n}):
            {S}[0] = {zero}
            for j in range({m}):
                {S}[0] = {S}[0] + {A}[i, j] * {X}[j]
            for j in range({m}):
                {Y}[j] = {Y}[j] + {A}[i, j] * {S}[0]"""
    in_place = f"""
        for i in range({n}):
            for j in range({m}):
                {R}[j] = {zero}
                for k in range({m}):
                    {R}[j] = {R}[j] + {A}[i, k] * {B}[k, j]
            for j in range({m}):
                {A}[i, j] = {R}[j]"""
    triangular_product = f"""
        for i, j in T.grid({n}, {m}):
            for k in range(i + 1, {n}):
                {A}[i, j] = {A}[i, j] + {C}[k, i] * {A}[k, j]"""
    scalar_sum = f"""
        for i, j in T.grid({n}, {n}):
            {S}[0] = {zero}
            for k in range({m}):
                {S}[0] = {S}[0] + {A}[i, k] * {A}[j, k]
            {C}[i, j] = T.max({S}[0], {C}[i, j])"""
    w.write(w.rng.choice([rank_update, mirrored, there_and_back, in_place, triangular_product, scalar_sum]))
    return [a, c, y]


def sparse_rows(w):
    rows, entries, columns, width = w.size(9, 40, 130), 400, 23, w.size(1, 1, 5, 16)

    def starts(data, shape):
        return np.sort(data.integers(0, entries + 1, shape))

    start = w.tensor(w.extent(f"{rows} + 1"), dtype="int32", fill=starts)
    column = w.tensor(entries, dtype=w.rng.choice(["int32", "int64"]), fill=lambda x, n: x.integers(0, columns, n))
    values, dense, result = w.tensor(entries), w.tensor(columns, width), w.tensor(rows, width)
    own, picked, span = result["v", "c"], dense[column["k"], "c"], f"range({start['v']}, {start['v + 1']})"
    gather, scatter = f"{own} = {own} + {values['k']} * {picked}", f"{picked} = {picked} + {values['k']} * {own}"
    bodies = [
        f"for c in range({width}):;     {own} = {w.number(0)};     for k in {span}:;         {gather}",
        f"for k in {span}:;     for c in range({width}):;         {w.rng.choice([gather, scatter])}",
    ]
    w.nest({"v": rows}, w.rng.choice(bodies))
    return [result, dense]


def scan(w):
    """Running sums and filters along one axis, forwards or backwards, between two elementwise stages."""
    axes = {"i": w.size(1, 5, 33, 64), "j": w.size(6, 20, 70)} if w.chance(0.8) else {"i": w.size(100, 1500)}
    at = list(axes)
    source = w.tensor(*axes.values())
    source = w.compute(axes, f"{source[at]} * {source[at]}", 9) if w.chance(0.5) else source
    for _ in range(w.rng.choice([1, 1, 2])):
        along, result = w.rng.choice(at), w.temporary(*axes.values(), bound=np.inf)
        forms = w.rng.choice([("{0}", "{0} - 1")] * 2 + [("{1} - 1 - {0}", "{1} - {0}")])
        here, before = ([form.format(x, axes[x]) if x == along else x for x in at] for form in forms)
        a, b = result[before], source[here]
        update = w.rng.choice([f"{a} + {b}", f"T.max({a}, {b})", f"{b} - {a}", _kept_small(w, f"{a} + {a} + {b}")])
        w.nest(axes, f"{result[here]} = T.if_then_else({along} == 0, {b}, {update})")
        source = w.compute(axes, result[at], result.bound)
    return [source]


def histogram(w):
    """Counts or weighted sums, which a later stage may look up."""
    axes, bins = {"i": w.size(1, 6, 50), "j": w.size(40, 129)}, w.rng.choice([2, 7, 16])
    keys = w.tensor(*axes.values(), dtype=w.rng.choice(["uint8", "int32"]), fill=lambda x, n: x.integers(0, bins, n))
    own = {"i": axes["i"]} if w.chance(0.25) else {}
    counts = w.temporary(*own.values(), bins)
    element, weight = counts[[*own, f'T.Cast("int32", {keys["i", "j"]})']], w.tensor(*axes.values())["i", "j"]
    w.nest(own | {"b": bins}, f"{counts[[*own, 'b']]} = {w.number(0)}")
    update = w.rng.choice(
        [f"{element} + {w.number(1)}", f"{element} + {weight}", f"T.max({element}, {weight})", weight]
    )
    w.nest(own, f"{element} = {update}", {name: n for name, n in axes.items() if name not in own})
    return [w.compute(axes, element, np.inf) if w.chance(0.4) else counts]


def small_problems(w):
    """Each iteration of the outer loops works through arrays of its own, and may add to totals that all share."""
    rng, fold = w.rng, w.folded
    batch, m = w.size(5, 33, 70), rng.choice([3, 6, 11])
    data, rows, last = w.tensor(batch, 3, m), w.tensor(batch, 3, m), w.tensor(batch, 3)
    totals, row, s = w.tensor(m), w.temporary(m), w.temporary(1)
    w.enter(f"for b in range({batch}):")
    w.enter(f"for c in range({rng.choice([1, 3, 'b % 3'])}):")
    w.write(f"{s[0]} = {w.number(1)}\nfor j in range({m}):\n    {row['j']} = {data['b', 'c', 'j']}")
    sweeps = [
        f"for j in range(1, {m}):\n    {row['j']} = {fold(row['j'] + ' - 2 * ' + row['j - 1'])}",
        f"for t in range({m}):\n    for j in range({m - 1} - t):\n"
        f"        {row['j']} = T.max({row['j']}, {row['j + 1']})",
        f"for j in range({m}):\n    {s[0]} = {fold(s[0] + ' * 2 + ' + row['j'])}\n    {rows['b', 'c', 'j']} = {s[0]}",
        f"for j in range({m}):\n    {s[0]} += {row['j']} * {data['b', 0, 'j']}\n{s[0]} = {fold(s[0])}",
        f"for j in range({m}):\n    if {row['j']} > {s[0]}:\n        {row[f'{m - 1} - j']} = {s[0]}",
        f"{row[f'T.int32({s[0]}) % {m}']} = {w.number(2)}",
    ]
    ends = [
        f"{totals[0]} += {s[0]}",
        f"{totals[1]} = T.max({totals[1]}, {row[1]} + {s[0]})",
        f"for j in range({m}):\n    {totals['j']} += {row['j']}",
        f"if {s[0]} > 0:\n    {totals[f'T.int32({row[0]}) % {m}']} += {s[0]}",
        f"{s[0]} = {fold(s[0] + ' + ' + totals[2])}",
    ]
    for text in (*rng.choices(sweeps, k=rng.randint(1, 3)), *rng.sample(ends, rng.choice([0, 0, 1, 1, 2]))):
        w.write(text)
    w.write(f"{last['b', 'c']} = {s[0]} + {row[0]}")
    return [rows, last, totals]


def sweep_in_place(w):
    """Loads lie ahead of the store or behind it, at distances that may be known only in the call."""
    rng, n = w.rng, w.size(9, 40, 150)
    x, y, shifts = w.tensor(2, w.extent(f"2 * {n} + 12")), w.tensor(n), w.tensor(3, dtype="int32")
    w.enter("for t in range(3):")
    w.write(f"d = {shifts['t']} % 7 - 3")
    at = rng.choice(["i + 6", "i + 6", f"{n} + 5 - i", "2 * i + 6"])
    ahead = rng.choice(["+", "+", "-"])
    loads = [x[rng.choice([0, 0, 0, "t % 2"]), f"{at} {ahead} {rng.choice([0, 1, 2, 5, 'd'])}"] for _ in range(3)]
    store = f"{x[0, at]} = {rng.choice([w.folded(f'{loads[0]} - {loads[1]} * 2'), f'T.max({x[0, at]}, {loads[0]})'])}"
    other = f"{y['i']} = {loads[2]}"
    body = rng.choice([[store], [store], [other, store], [store, other], [f"if {y['i']} > 0:", f"    {store}"]])
    w.write("\n    ".join([f"for i in range({n}):", *body]))
    return [x, y]

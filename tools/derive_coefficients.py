"""Derive the polynomials and split constants of the vector math functions, and print them as a module.

    pip install mpmath
    python tools/derive_coefficients.py > backends/llvm/math/coefficients.py && ruff format backends/llvm

Each polynomial is the weighted minimax fit (Remez's exchange, on a grid) of the lowest degree that meets its tolerance.
The weight turns an error in the polynomial into the relative error of the function that uses it.
"""

import itertools

import mpmath as mp

mp.mp.prec = 240
GRID_POINTS = 1200
TOLERANCES = {"float32": mp.mpf(2) ** -25, "float64": mp.mpf(2) ** -54}
HALF_LN2 = mp.log(2) / 2 * 1.001
LOG_BOUND = (3 - 2 * mp.sqrt(2)) ** 2 * 1.001
TRIG_BOUND = (mp.pi / 4) ** 2 * 1.001


def remez(points, values, weights, count):
    """The `count` coefficients, lowest power first, and the largest weighted error."""
    chosen = [round((k + 0.5) * len(points) / (count + 1)) for k in range(count + 1)]
    for _ in range(40):
        rows = [[points[i] ** p for p in range(count)] + [(-1) ** k / weights[i]] for k, i in enumerate(chosen)]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in chosen])
        errors = [w * (mp.polyval(coefficients[::-1], x) - y) for x, y, w in zip(points, values, weights, strict=True)]
        worst = max(map(abs, errors))
        if worst <= 1.01 * abs(level):
            break
        runs = itertools.groupby(range(len(points)), key=lambda i: errors[i] > 0)
        chosen = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
        while len(chosen) > count + 1:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)
    return coefficients, worst


def fit(function, weight, low, high, tolerance):
    angles = [mp.pi * (k + 0.5) / GRID_POINTS for k in range(GRID_POINTS)]
    points = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    values, weights = [function(x) for x in points], [abs(weight(x)) for x in points]
    for count in itertools.count(2):
        coefficients, error = remez(points, values, weights, count)
        if error <= tolerance:
            return tuple(map(float, coefficients))


def of_root(function):
    return lambda z: function(mp.sqrt(z))


def erfc_root(x):
    return 4 * (mp.erfc(x) ** -0.25 - 1) / x - 1


def erfc_root_weight(x):
    return x * mp.erfc(x) ** 1.25 / mp.erf(x)


def scaled_erfc(q):
    x = 4 * (1 + q) / (1 - q)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def problems():
    """By name: what the polynomial P stands for, the function, the weight and the interval."""
    return {
        "EXP": (
            "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2) / 2",
            (lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -HALF_LN2, HALF_LN2),
        ),
        "LOG": (
            "2 atanh(s) = 2 s + s^3 P(s^2), for |s| <= 3 - 2 sqrt(2)",
            (of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3), lambda z: z / 2, 0, LOG_BOUND),
        ),
        "SIN": (
            "sin(r) = r + r^3 P(r^2), for |r| <= pi / 4",
            (of_root(lambda r: (mp.sin(r) - r) / r**3), of_root(lambda r: r**3 / mp.sin(r)), 0, TRIG_BOUND),
        ),
        "COS": (
            "cos(r) = 1 + r^2 P(r^2), for |r| <= pi / 4",
            (of_root(lambda r: (mp.cos(r) - 1) / r**2), of_root(lambda r: 2 * r**2 / mp.cos(r)), 0, TRIG_BOUND),
        ),
        "TAN": (
            "tan(r) = r + r^3 P(r^2), for |r| <= pi / 4",
            (of_root(lambda r: (mp.tan(r) - r) / r**3), of_root(lambda r: 2 * r**3 / mp.tan(r)), 0, TRIG_BOUND),
        ),
        "ASIN": (
            "asin(x) = x + x^3 P(x^2), for |x| <= 1 / 2",
            (of_root(lambda x: (mp.asin(x) - x) / x**3), of_root(lambda x: 2 * x**3 / mp.asin(x)), 0, 0.25),
        ),
        "ATAN": (
            "atan(x) = x + x^3 P(x^2), for |x| <= 1",
            (of_root(lambda x: (mp.atan(x) - x) / x**3), of_root(lambda x: x**3 / mp.atan(x)), 0, 1),
        ),
        "ERFC": (
            "erfc(x) = exp(-x^2) (1 + P(q)) / (1 + 2 x), with q = (x - 4) / (x + 4), for 0 <= x <= 28",
            (lambda q: scaled_erfc(q) - 1, lambda q: 2 / scaled_erfc(q), -1, 0.75),
        ),
    }


def split(value, *widths):
    """`value` as a sum of numbers with these many significant bits."""
    parts = []
    for width in widths:
        with mp.workprec(width):
            part = +value
        parts.append(float(part))
        value -= part
    return tuple(parts)


def main():
    print('"""Constants of the vector math functions, lowest power first. Made by tools/derive_coefficients.py."""\n')
    for name, (meaning, problem) in problems().items():
        table = {dtype: fit(*problem, tolerance) for dtype, tolerance in TOLERANCES.items()}
        print(f"#: {meaning}.\n{name} = {table!r}")
    root = (lambda f: mp.cbrt(1 + f)), (lambda f: 1 / mp.cbrt(1 + f)), mp.sqrt(0.5) - 1, mp.sqrt(2) - 1
    table = {dtype: fit(*root, mp.sqrt(tolerance) / 4) for dtype, tolerance in TOLERANCES.items()}
    print(f"#: cbrt(1 + f) = P(f), to over half the bits, for 1 + f between sqrt(1/2) and sqrt(2).\nCBRT = {table!r}")
    tolerance = TOLERANCES["float64"]
    near = of_root(lambda x: mp.erf(x) / x - 1), of_root(lambda x: x / mp.erf(x) / 2)
    far = (lambda t: mp.log(mp.erfc(1 + t))), (lambda t: max(mp.erfc(1 + t), tolerance * 50))
    print(f"#: erf(x) = x + x P(x^2), for |x| <= 1, in float64.\nERF_NEAR = {fit(*near, 0, 1, tolerance)!r}")
    print("#: erf(1 + t) = 1 - exp(P(t)), from t = 0 until it rounds to 1 in float64.")
    print(f"ERF_FAR = {fit(*far, 0, 5, tolerance)!r}")
    tail = of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5)
    print("#: 2 atanh(s) = 2 s + 2 s^3 / 3 + s^5 P(s^2), to 67 bits.")
    print(f"LOG_TAIL = {fit(tail, lambda z: z * z / 2, 0, LOG_BOUND, mp.mpf(2) ** -67)!r}")
    print("#: erfc(x) = (1 + (x + x P(x)) / 4)^-4, from x = 0 until erf(x) rounds to 1 in float32.")
    print(f"ERFC_ROOT = {fit(erfc_root, erfc_root_weight, 0, 4, TOLERANCES['float32'])!r}")
    print("\n# Sums whose leading parts are short enough to be multiplied exactly by an exponent or a quadrant.")
    for name, value in {"LN_2": mp.log(2), "LOG10_2": mp.log10(2)}.items():
        print(f"{name} = { {'float32': split(value, 15, 24), 'float64': split(value, 41, 53)}!r}")
    print(f"HALF_PI = { {'float32': split(mp.pi / 2, 33, 53), 'float64': split(mp.pi / 2, 33, 33, 33, 53)}!r}")
    print(f"TWO_THIRDS = {split(mp.mpf(2) / 3, 53, 53)!r}")


if __name__ == "__main__":
    main()

"""Runs seeded random graphs in ferrule and in NumPy, on the default device, and compares them.

A seed fixes a graph's structure, which arrays are held, and where it is evaluated. Each structure
runs at several sizes, offsets and scalars, so later runs meet the plans of earlier ones. Data are
small integers, so most results must be exact. The others carry a bound on their error.

    expressions.py  the language of a graph's steps, which NumPy and ferrule both evaluate
    graph.py        draws a graph, and sizes at which it is valid
    bounds.py       how far ferrule's value of a step may be from NumPy's
    case.py         a graph with sizes and data: NumPy's values, and ferrule's arrays
    modes.py        the ways to evaluate a case, with gradients.py and limits.py
    runner.py       runs seeds, and __main__.py is the command for long runs

A seed names a regression, so a change must not alter what a seed draws.
"""

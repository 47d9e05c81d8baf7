"""The agent's tool for exact mathematics, through SymPy."""


def symbolic(expression: str) -> str:
    import sympy

    result = sympy.sympify(expression, rational=True)
    return str(result.doit() if isinstance(result, sympy.Basic) else result)

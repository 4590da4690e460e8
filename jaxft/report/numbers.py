"""Formatting of scores, to the precision of their confidence intervals."""

import math

# Outside this range of magnitudes, a figure is in scientific notation.
MIN_FIXED_POINT = 1e-6
MAX_FIXED_POINT = 1e12


def format_interval(
    mean: float | None, low: float | None = None, high: float | None = None, sign: str = "+"
) -> str:
    """Format a figure and its interval, to two significant digits of the interval's width.

    An interval that is empty or None is omitted. `sign` is the sign option of a format
    specification.
    """
    if mean is None:
        return ""
    if low is None or high is None or not 0 < high - low < math.inf:
        return format_number(mean, sign)
    texts = [format_to_width(value, high - low, sign) for value in (mean, low, high)]
    return "{} ({} to {})".format(*texts)


def format_to_width(value: float, width: float, sign: str = "") -> str:
    """Format `value` up to the second significant digit of the positive `width`."""
    decimal_count = 1 - math.floor(math.log10(width))
    rounded = round(value, decimal_count)
    if MIN_FIXED_POINT <= width < MAX_FIXED_POINT or rounded == 0:
        decimal_count = max(decimal_count, 0) if width >= MIN_FIXED_POINT else 0
        return f"{rounded:{sign}z,.{decimal_count}f}"
    return f"{rounded:{sign}.{decimal_count + math.floor(math.log10(abs(rounded)))}e}"


def format_number(value: float, sign: str = "") -> str:
    """Format a score of any magnitude. `sign` is the sign option of a format specification."""
    precision = ".4f" if value == 0 or 5e-5 <= abs(value) < 100 else ".4g"
    return format(value, sign + precision)

"""Parsing of ARFF text. liac-arff takes a subset of Weka's syntax, to which it is reduced first."""

import re

import arff
import pandas as pd

QUOTED = r"""(?<![^\s,{])(?:'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")"""
COMMENT = re.compile(rf"({QUOTED})|(?<![^\s,}}])%.*")
# What follows these types is a range, which Weka ignores, or a date format.
ATTRIBUTE = re.compile(
    rf"^[ \t]*@attribute\s+({QUOTED}|\S+)\s+(date|integer|real|numeric)\b.*", re.I | re.M
)
# Whitespace separates the values of a dense row, as commas do.
SEPARATOR = re.compile(
    rf"({QUOTED}|^[ \t]*(?:@(?!attribute.*\{{).*|@[^{{]*|\{{.*))|(?<=[^\s,{{])[ \t]+(?=[^\s,}}])",
    re.I | re.M,
)


def parse_arff(text: str) -> pd.DataFrame:
    """Return the rows of `text`, with categories for nominal attributes and strings for dates."""
    text = COMMENT.sub(r"\1", text)
    integer_names = [name for name, kind in ATTRIBUTE.findall(text) if kind.lower() == "integer"]
    # liac-arff would truncate a fraction in an integer attribute.
    text = ATTRIBUTE.sub(
        lambda match: f"@attribute {match[1]} {'string' if match[2].lower() == 'date' else 'real'}",
        text,
    )
    content = arff.loads(SEPARATOR.sub(lambda match: match[1] or ",", text))
    types = dict(content["attributes"])
    frame = pd.DataFrame(content["data"], columns=list(types))
    dtypes = {name: "category" for name in types if isinstance(types[name], list)}
    names = (name.strip("'\"") for name in integer_names)
    return frame.astype(dtypes | {name: int for name in names if (frame[name] % 1 == 0).all()})

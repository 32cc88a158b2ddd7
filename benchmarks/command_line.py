"""The command line of a benchmark whose parts or models can be chosen by name."""

import argparse
from collections.abc import Collection


def parser_of_names(description: str | None, known: Collection[str], kind: str = "model") -> argparse.ArgumentParser:
    """Return a parser whose option `names` lists some of the `known` ones, or by default all."""

    def checked(name: str) -> str:
        if name not in known:
            parser.error(f"there is no {kind} {name}; choose from {', '.join(known)}.")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", type=checked, metavar="NAME", default=list(known), help=f"any of {', '.join(known)}"
    )
    return parser

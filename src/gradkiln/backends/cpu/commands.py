"""The commands that the native runner knows."""

from enum import IntEnum


class Command(IntEnum):
    """A program is a table with four 64-bit words to a command: its kind, then three that depend on it."""

    LAUNCH = 0  # a loaded kernel, its task count, and the address of its argument addresses
    GUARD = 1  # two unused words, and the address of the address of a word that stops the run unless it is zero
    # These two enclose a loop. Each has the distance to the other, 1 or -1 for the direction, and the address of two
    # addresses: of the word that holds the present step, and of the word that says how many to take.
    ENTER = 2
    REPEAT = 3

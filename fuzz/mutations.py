"""Changes to an input: for the tests, which have no fuzzer, and beside the fuzzer's own."""

import pickle
import pickletools
import random
from itertools import pairwise

_NUMBERS = (-1, 0, 1, 2, 3, 2**20, 2**31, 2**55, 2**64, 0.5, float("nan"))
_OTHERS = (None, True, "", "0", "\ud800", (), (0,), (2**28, 2**28), [], [[]], {}, {0: {}})
_VALUES = [pickletools.optimize(pickle.dumps(value, 2))[2:-1] for value in _NUMBERS + _OTHERS]


def mutated(original: bytes, rng: random.Random) -> bytes:
    """Cut, overwritten, shortened or with a flipped bit: for the tests, which have no fuzzer."""
    data = bytearray(original)
    at = rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 16] = rng.randbytes(len(data[at : at + 16]))
        case 2:
            del data[at : at + rng.randint(1, 4)]
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def with_another_value(original: bytes, rng: random.Random) -> bytes | None:
    """Still a pickle, with one value in the place of another. None if it was no pickle.

    Nearly every change to a pickle's bytes ends in the interpreter, and so tests no dialect.
    """
    try:
        instructions = list(pickletools.genops(original))
    except ValueError:
        return None
    made = [
        following[2]
        for (opcode, _, _), following in pairwise(instructions)
        if opcode.stack_after and opcode.name != "MARK"
    ]
    if not made:
        return None
    at = rng.choice(made)
    earlier = pickle.BINGET + bytes([rng.randrange(min(256, 1 + made.index(at) // 4))])
    return original[:at] + pickle.POP + rng.choice([*_VALUES, *[earlier] * 6]) + original[at:]

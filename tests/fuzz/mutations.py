"""Seeded damage to bytes and to JSON."""

import copy
import struct

NUMBERS = [0, 1, 2, 3, 7, 8, 9, 31, 255, 4096, 65537, 1 << 22, 1 << 26, (1 << 31) - 1, 1 << 32, 1 << 62, (1 << 64) - 1]
VALUES = [
    *NUMBERS,
    *(-1, -(1 << 70), 10**400, 0.5, 1e308, float("nan"), float("inf"), True, False, None),
    *("", "x", "../x", "\0", "\ud800", "é" * 5000, "f32", "q4_0", "dense", "expert"),
    *([], [[]], [0], [-1, 1], ["x"], [1 << 40] * 50, {}, {"x": {}}),
]


def mutate_bytes(random, data, within=None):
    """A few edits, which start in the first `within` bytes."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        if not data:
            break
        at, length = random.randrange(min(within or len(data), len(data))), random.choice([1, 2, 8, 100])
        match random.randrange(8):
            case 0 | 1:
                data[at] ^= 1 << random.randrange(8)
            case 2 | 3 | 4:
                width = random.choice([4, 8])
                data[at : at + width] = struct.pack("<Q", random.choice(NUMBERS))[:width]
            case 5:
                del data[at : at + length]
            case 6:
                data[at:at] = data[at : at + length] * random.choice([1, 3000])
            case 7:
                del data[at:]
    return bytes(data)


def mutate_json(random, value):
    """Replace, drop or repeat a few values. The walk is from the root, so a long list gets no more than others."""
    value = copy.deepcopy(value)
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        parent = value
        while parent:
            key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if isinstance(parent[key], dict | list) and parent[key] and random.random() < 0.8:
                parent = parent[key]
                continue
            if (choice := random.random()) < 0.15:
                del parent[key]
            elif choice < 0.25 and isinstance(parent, list):
                parent.insert(key, copy.deepcopy(parent[key]))
            elif choice < 0.6 and type(parent[key]) is int:
                parent[key] = random.choice(NUMBERS)
            else:
                parent[key] = copy.deepcopy(random.choice(VALUES))
            break
    return value

"""The cards that gpudeck knows by itself. `fleet.catalog` reads spellings against these tables."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    sizes: tuple[int, ...]  # GB of each GPU, as it is sold
    aliases: tuple[str, ...] = ()


def _family(prefix: str, sizes: dict[str, int | tuple[int, ...]], *also: str) -> list[Card]:
    """Each card is also known by its model after any prefix in `also`."""
    return [
        Card(f"{prefix} {model}".strip(), gb if isinstance(gb, tuple) else (gb,), tuple(f"{p} {model}" for p in also))
        for model, gb in sizes.items()
    ]


# "RTX 4000", "RTX 5000" and "RTX 6000" are left out on purpose: each has been the name of several generations.
CARDS = [
    *_family("", {"K20": 5, "K40": 12, "K80": 12, "M40": (12, 24), "M60": 8, "P4": 8, "P40": 24, "P100": (12, 16)}),
    *_family("", {"V100": (16, 32), "V100S": 32, "T4": 16, "T4G": 16, "T400": (2, 4), "T600": 4, "T1000": (4, 8)}),
    *_family("", {"A2": 16, "A10": 24, "A10G": 24, "A16": 16, "A30": 24, "A40": 48}),
    *_family("", {"A100": (40, 80), "A800": (40, 80), "L2": 24, "L4": 24, "L20": 48, "L40": 48, "L40S": 48}),
    *_family("", {"H20": (96, 141), "H100": (80, 94, 96), "H800": (80, 94), "GH200": (96, 144)}),
    Card("H200", (141,), ("H200X",)),  # the aliases with an X are Lightning AI's
    Card("B200", (180,), ("B200X",)),
    *_family("", {"GB200": 186, "B300": (), "GB300": (), "GB10": ()}),
    *_family("Quadro", {"P400": 2, "P620": 2, "P1000": 4, "P2000": 5, "P4000": 8, "P5000": 16, "P6000": 24}, ""),
    *_family("Quadro", {"GP100": 16, "GV100": 32, "RTX 4000": 8, "RTX 5000": 16, "RTX 6000": 24}),
    Card("Quadro RTX 8000", (48,), ("RTX 8000",)),
    *_family("RTX", {"A400": 4, "A1000": 8, "A2000": (6, 12), "A4000": 16, "A4500": 20, "A5000": 24}, ""),
    *_family("RTX", {"A5500": 24, "A6000": 48, "2000 Ada": 16, "4000 Ada": 20, "4000 SFF Ada": 20}, ""),
    *_family("RTX", {"4500 Ada": 24, "5000 Ada": 32, "5880 Ada": 48, "6000 Ada": 48}, ""),
    *_family("RTX", {"PRO 2000": 16, "PRO 4000": 24, "PRO 4500": 32, "PRO 5000": (48, 72)}, ""),
    Card("RTX PRO 6000", (96,), ("PRO 6000", "RTX 6000 PRO")),
    *_family("Titan", {"X": 12, "Xp": 12, "V": 12, "RTX": 24}, "GTX Titan"),
    *_family("GTX", {"1060": (3, 6), "1070": 8, "1070 Ti": 8, "1080": 8, "1080 Ti": 11, "1650": 4, "1660": 6}, ""),
    *_family("RTX", {"2060": (6, 12), "2060 Super": 8, "2070": 8, "2070 Super": 8, "2080": 8, "2080 Super": 8}, ""),
    *_family("RTX", {"2080 Ti": 11, "3050": (6, 8), "3060": (8, 12), "3060 Ti": 8, "3070": 8, "3070 Ti": 8}, ""),
    *_family("RTX", {"3080": (10, 12), "3080 Ti": 12, "3090": 24, "3090 Ti": 24, "4060": 8, "4060 Ti": (8, 16)}, ""),
    *_family("RTX", {"4070": 12, "4070 Super": 12, "4070 Ti": 12, "4070 Ti Super": 16, "4080": 16}, ""),
    *_family("RTX", {"4080 Super": 16, "4090": 24, "4090 D": 24, "5060": 8, "5060 Ti": (8, 16), "5070": 12}, ""),
    *_family("RTX", {"5070 Ti": 16, "5080": 16, "5090": 32}, ""),
    # An MI250 has two dies, which most tools count as two GPUs of half the size.
    *_family("", {"MI50": (16, 32), "MI60": 32, "MI100": 32, "MI210": 64, "MI250": (64, 128), "MI250X": (64, 128)}),
    *_family("", {"MI300A": 128, "MI300X": 192, "MI325X": 256, "MI350X": 288, "MI355X": 288}),
    *_family("RX", {"6800 XT": 16, "6900 XT": 16, "7900 XT": 20, "7900 XTX": 24, "9070 XT": 16}, ""),
    *_family("Radeon PRO", {"W6800": 32, "W7800": (32, 48), "W7900": 48}, ""),
    *_family("", {"Max 1100": 48, "Max 1550": (64, 128), "Flex 140": 6, "Flex 170": 16}),
    *_family("Arc", {"A750": 8, "A770": (8, 16), "B580": 12, "Pro B60": 24}, ""),
    Card("Gaudi", (32,), ("HL-205",)),
    Card("Gaudi 2", (96,), ("HL-225",)),
    Card("Gaudi 3", (128,), ("HL-325", "HL-325L")),
]

# Words that follow a card's name and settle its memory. The sizes in a GH200's name are those of its CPU's memory.
IMPLIED_SIZES = {("H100", "nvl"): 94, ("H800", "nvl"): 94, ("GH200", "480gb"): 96, ("GH200", "120gb"): 96}

# How many compute slices a card has under MIG.
COMPUTE_SLICES = {
    **dict.fromkeys(("A100", "A800", "H20", "H100", "H800", "H200", "GH200", "B200", "GB200", "B300", "GB300"), 7),
    "A30": 4,
    "RTX PRO 6000": 4,
    "RTX PRO 5000": 2,
    "RTX PRO 4500": 2,
}

# The MIG profiles of each card and size, to tell what a profile with no card's name is a slice of.
PROFILES = {
    ("A30", 24): "1g.6gb 2g.12gb 4g.24gb",
    ("A100", 40): "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
    ("A100", 80): "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    ("H100", 80): "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    ("H100", 94): "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
    ("H100", 96): "1g.12gb 1g.24gb 2g.24gb 3g.48gb 4g.48gb 7g.96gb",
    ("GH200", 96): "1g.12gb 1g.24gb 2g.24gb 3g.48gb 4g.48gb 7g.96gb",
    ("GH200", 144): "1g.18gb 1g.36gb 2g.36gb 3g.72gb 4g.72gb 7g.144gb",
    ("H200", 141): "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
    ("B200", 180): "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
    ("GB200", 186): "1g.23gb 1g.47gb 2g.47gb 3g.93gb 4g.93gb 7g.186gb",
    ("RTX PRO 6000", 96): "1g.24gb 2g.48gb 4g.96gb",
    ("RTX PRO 5000", 48): "1g.24gb 2g.48gb",
    ("RTX PRO 4500", 32): "1g.16gb 2g.32gb",
}

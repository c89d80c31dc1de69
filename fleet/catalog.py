"""GPU models: one name, memory and slice size for each spelling.

Rows keep the provider's spelling, and are resolved when they are read. A spelling is recognised only if every word of
it is understood, so two cards are never merged by a guess.
"""

import math
import re
from collections.abc import Iterable
from enum import IntEnum
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from fleet.cache import KEPT_VERSIONS, version_of
from fleet.cards import CARDS, COMPUTE_SLICES, IMPLIED_SIZES, PROFILES, Card
from fleet.models import ChangeCounter, GpuSpelling

T = TypeVar("T")

NO_GPU = "no GPU"  # the model of a job that asked for none
TOPIC = "catalog"
MEMOISED = 4096

_WORD = r"(?<![a-z0-9]){}(?![a-z0-9])".format
_PROFILE = re.compile(_WORD(r"(?:([1-7])c[._])?([1-7])g[._-]?([0-9]{1,3})gb(?:([+._-])(me(?:\.all)?|gfx))?"))
_VIRTUAL = re.compile(r"(?<=[a-z0-9])[ -]([0-9]{1,2})([abcq])$")  # a vGPU, as in L40S-12Q
_DIVIDED = re.compile(_WORD("(mig|shared)"))
_MEMORY = re.compile(_WORD(r"([0-9]{1,4}) ?g(?:i?b)?"))
_MACHINE = re.compile(r"^lit-(.+?)(?:-[0-9]{1,2}(?:-small)?)?$")  # Lightning AI's, which end in a count
_FILLER = re.compile(
    r"\((?:r|tm)\)|(?<![a-z])(?:nvidia|tesla|geforce|grid|amd|instinct|radeon|intel|habana)"
    r"|(?<![a-z])(?:sxm[2-6]?|pcie|nvl|nvlink|oam|hbm[23]?e?|mega|gpu|data.?center|generation|blackwell|server"
    r"|workstation|edition|max.?q)(?![a-z])"
)


class GpuModel(NamedTuple):
    name: str  # the card's, for reports and prices. An unknown spelling is its own name
    memory_gib: int | None = None  # of one unit, so a slice's own
    share: float = 1  # of a card, for a slice
    part: str = ""  # what a unit is where it is not a whole card: a profile, a fraction, "MIG" or "shared"
    card_gib: int | None = None
    known: bool = False

    @property
    def pool(self) -> str:
        """What free GPUs are counted by: a free slice is not a free card."""
        return f"{self.name} {self.part}" if self.known and self.part else self.name

    @property
    def sizes_gb(self) -> tuple[int, ...]:
        """The memory that one unit can have. Empty if that is not known."""
        return (self.memory_gib,) if self.memory_gib else () if self.part else _SIZES.get(self.name, ())

    @property
    def label(self) -> str:
        """For display: `pool`, and the memory of a card that comes in several sizes."""
        if self.known and not self.part and self.card_gib and _SIZES.get(self.name) != (self.card_gib,):
            return f"{self.name} {self.card_gib} GB"
        return self.pool


class Fit(IntEnum):
    """How closely a wanted model describes a spelling."""

    NONE = 0
    ONE_OF_SEVERAL = 1  # the job holds other models too
    SIZE_NOT_KNOWN = 2  # a size is wanted, and the spelling gives none
    CARD = 3
    SIZE = 4
    PART = 5  # the same slice of the same card
    SPELLING = 6


class Mapping(NamedTuple):
    """What an admin says that a spelling means. What is left out follows from the model's name."""

    spelling: str
    name: str
    memory_gib: int | None = None
    share: float | None = None


class Catalog:
    def __init__(self, mappings: Iterable[Mapping] = ()) -> None:
        self._mappings = list(mappings)
        self._mapped = {mapping.spelling.casefold(): _from_mapping(mapping) for mapping in self._mappings}
        self.model = lru_cache(MEMOISED)(self._model)
        self.label = lru_cache(MEMOISED)(self._label)
        self.fit = lru_cache(MEMOISED)(self._fit)

    @cached_property
    def of_names(self) -> "Catalog":
        """For reading a price's model. That one provider's `a100` has 80 GB does not narrow the name A100."""

        def only_narrows(spelling: str) -> bool:
            return (known := _built_in(spelling)).known and known.name == self.model(spelling).name

        return Catalog(mapping for mapping in self._mappings if not only_narrows(mapping.spelling))

    def matches(self, wanted: str, spelling: str) -> bool:
        """Whether it surely is the wanted model, as a price needs. A card's name covers its sizes and slices.

        A size does not cover a spelling that gives none, so of two different models at most one covers the other.
        """
        return self.fit(wanted, spelling) >= Fit.CARD

    def may_match(self, wanted: str, spelling: str) -> bool:
        """For finding things. It also takes a size that is not known, and a job that holds other models too."""
        return self.fit(wanted, spelling) > Fit.NONE

    def satisfies(self, wanted: str, spelling: str) -> bool:
        """Whether such a GPU surely serves someone who needs the wanted one: no slice for a card, no unknown size."""
        fit = self.fit(wanted, spelling)
        return fit >= Fit.PART or (fit >= Fit.CARD and not self.model(spelling).part)

    def knows(self, wanted: str) -> bool:
        """Whether it is a spelling or a name of a known model."""
        named = (text.casefold() for model in self._mapped.values() for text in (model.name, model.label))
        return self.model(wanted).known or wanted.casefold() in named

    def models(self, spelling: str) -> list[GpuModel]:
        """A job that holds several models spells them as "a, b"."""
        return [self._single(piece) for piece in self._pieces(spelling)]

    def _pieces(self, spelling: str) -> list[str]:
        pieces = [piece.strip() for piece in spelling.split(",") if piece.strip()]
        return pieces if len(pieces) > 1 and spelling.casefold() not in self._mapped else [spelling]

    def _single(self, spelling: str) -> GpuModel:
        return self._mapped.get(spelling.strip().casefold()) or _built_in(spelling)

    def _model(self, spelling: str) -> GpuModel:
        """Several models keep what they agree on. Their share is the smallest, so that no hour is billed in excess."""
        names, memories, shares, parts, sizes, known = zip(*self.models(spelling), strict=True)
        name = ", ".join(sorted(set(names))) if any(known) else spelling
        return GpuModel(name, _agreed(memories), min(shares), _agreed(parts) or "", _agreed(sizes), all(known))

    def _label(self, spelling: str) -> str:
        models = self.models(spelling)
        return ", ".join(dict.fromkeys(it.label for it in models)) if any(it.known for it in models) else spelling

    def _fit(self, wanted: str, spelling: str) -> Fit:
        table = [[self._fit_of_one(one, piece) for piece in self._pieces(spelling)] for one in self._pieces(wanted)]
        if not all(map(any, table)):
            return Fit.NONE
        return min(max(column) for column in zip(*table, strict=True)) or Fit.ONE_OF_SEVERAL

    def _fit_of_one(self, wanted: str, spelling: str) -> Fit:
        have, text = self._single(spelling), wanted.strip().casefold()
        if have.known and text == have.name.casefold():
            return Fit.CARD
        if text == spelling.strip().casefold():
            return Fit.SPELLING
        if text == have.label.casefold():
            return Fit.PART if have.part else Fit.SIZE
        # A mapping of `a100` to 80 GB is about one provider's word, and must not narrow the filter "A100".
        want = known if (known := _built_in(wanted)).known else self._single(wanted)
        if want.name.casefold() != have.name.casefold() or want.part not in ("", have.part):
            return Fit.NONE
        if want.card_gib and have.card_gib and want.card_gib != have.card_gib:
            return Fit.NONE
        if want.part:
            return Fit.PART
        if not want.card_gib or want.label == want.name:
            return Fit.CARD
        return Fit.SIZE if have.card_gib else Fit.SIZE_NOT_KNOWN


def current() -> Catalog:
    """It costs one small query, or none within `one_version`. Ask once, and not for each row."""
    return _catalog_at(version_of([TOPIC])[-1])


@lru_cache(maxsize=KEPT_VERSIONS)
def _catalog_at(version: int | None) -> Catalog:
    return Catalog(map(Mapping._make, GpuSpelling.objects.values_list(*Mapping._fields)))


def changed() -> None:
    """Call it last in the transaction that changes a mapping. It outdates every summary and page in all processes."""
    ChangeCounter.bump(TOPIC)
    ChangeCounter.bump("providers")


def sold_gb(measured_mib: float, *models: GpuModel) -> float:
    """The size under which a card with this reading is sold, or the reading in GB if no size of these models fits it.

    Makers mean GiB, less what the card keeps for itself: an "80 GB" H100 reports 79.6 GiB and a "24 GB" A10 22.5.
    """
    gib, gb = measured_mib / 1024, measured_mib * 2**20 / 1e9
    sizes = [size for model in models for size in (model.card_gib, *_SIZES.get(model.name, ())) if size]
    return min((size for size in sizes if round(gib) <= size <= round(gb)), default=math.floor(10 * gb) / 10)


def share_text(share: float) -> str:
    fraction = Fraction(share).limit_denominator(1000)
    return str(fraction) if abs(fraction - share) < 1e-9 else f"{share:g}"


def _from_mapping(mapping: Mapping) -> GpuModel:
    model, spelled = _built_in(mapping.name), _built_in(mapping.spelling)
    if spelled.part and not model.part and mapping.share != 1:  # it names the card that this is a part of
        sliced = _built_in(f"{mapping.name} {spelled.part}")
        model = sliced if sliced.known else spelled._replace(name=model.name, card_gib=model.card_gib)
    share = mapping.share or model.share
    part = model.part if share == model.share else "" if share == 1 else model.part or share_text(share)
    memory = mapping.memory_gib or (model.memory_gib if part == model.part else None)
    return GpuModel(model.name, memory, share, part, model.card_gib if part else memory, known=True)


def _built_in(spelling: str) -> GpuModel:
    text = _MACHINE.sub(r"\1", spelling.strip().lower())
    profile, text = _take(_PROFILE, text)
    divided, text = _take(_DIVIDED, text)
    virtual, text = _take(_VIRTUAL, text)
    card, size = _card(text)
    if profile:
        return _slice(spelling, profile, card, size, bare=not _key(text))
    if virtual:
        memory = int(virtual[1])
        if not (card and size and 0 < memory <= size):
            return GpuModel(spelling)
        return GpuModel(card.name, memory, memory / size, f"{memory}{virtual[2].upper()}", size, known=True)
    # Neither word says how large a unit is. A time-sliced one sees all of the card's memory.
    part = {"mig": "MIG", "shared": "shared"}[divided[1]] if divided else ""
    return GpuModel(card.name if card else spelling, None if part == "MIG" else size, 1, part, size, bool(card))


def _card(text: str) -> tuple[Card | None, int | None]:
    stated, rest = _take(_MEMORY, text)
    size = int(stated[1]) or None if stated else None
    if not (card := _BY_KEY.get(key := _key(rest))):
        return _BY_KEY_AND_SIZE.get(key, (None, size))
    implied = (gb for (name, word), gb in IMPLIED_SIZES.items() if name == card.name and word in text)
    return card, next(implied, size or _agreed(card.sizes))


def _slice(spelling: str, profile: re.Match[str], card: Card | None, size: int | None, *, bare: bool) -> GpuModel:
    used, slices, memory, sign, extra = profile.groups()
    plain = f"{slices}g.{memory}gb"
    part = f"{used}c." * bool(used) + plain + (f"{'-' if sign == '-' else '+'}{extra}" if extra else "")
    fitting = [sized for sized, profiles in PROFILES.items() if plain in profiles.split()]
    name = _agreed(name for name, _ in fitting) if bare else card and card.name
    if name and int(slices) <= COMPUTE_SLICES.get(name, 0):
        size = size or _agreed(gb for other, gb in fitting if other == name)
        return GpuModel(name, int(memory), int(used or slices) / COMPUTE_SLICES[name], part, size, known=True)
    # The smallest share that it can be, so that no hour is billed in excess.
    whole = max((COMPUTE_SLICES[name] for name, _ in fitting), default=max(COMPUTE_SLICES.values()))
    return GpuModel(spelling, int(memory), int(used or slices) / whole, part)


def _take(pattern: re.Pattern[str], text: str) -> tuple[re.Match[str] | None, str]:
    return pattern.search(text), pattern.sub(" ", text).strip(" _-")


def _key(text: str) -> str:
    """Without brands, form factors and separators, except between digits: `a10_0` is no A100."""
    words = " ".join(re.findall(r"[^\s_.-]+", _FILLER.sub(" ", text.lower())))
    return re.sub(r"(?<![0-9]) | (?![0-9])", "", words)


def _agreed(values: Iterable[T]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


_SIZES = {card.name: card.sizes for card in CARDS}
_BY_KEY = {_key(name): card for card in CARDS for name in (card.name, *card.aliases)}
_BY_KEY_AND_SIZE = {_key(f"{key} {gb}"): (card, gb) for key, card in _BY_KEY.items() for gb in card.sizes}  # a100_80

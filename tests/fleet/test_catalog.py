from itertools import permutations

import pytest

from fleet.cards import CARDS
from fleet.catalog import Catalog, Fit, GpuModel, Mapping

BUILT_IN = Catalog()

SPELLINGS = {
    ("A100", None): ["a100", "nvidia_a100", "NVIDIA A100", "nvidia-tesla-a100", "a100-pcie", " A100 "],
    ("A100", 80): ["NVIDIA-A100-SXM4-80GB", "NVIDIA A100 80GB PCIe", "a100_80", "a100-80g", "lit-a100-80gb-2"],
    ("A100", 40): ["NVIDIA A100-PCIE-40GB", "NVIDIA-A100-SXM4-40GB-SHARED"],
    ("A800", 80): ["NVIDIA A800 80GB PCIe"],
    ("H100", None): ["h100", "lit-h100-8", "H100 SXM", "h100pcie"],
    ("H100", 80): ["NVIDIA H100 80GB HBM3", "nvidia_h100_80gb_hbm3", "nvidia-h100-mega-80gb"],
    ("H100", 94): ["NVIDIA H100 NVL"],
    ("H200", 141): ["NVIDIA-H200", "H200X", "lit-h200x-8", "NVIDIA H200 NVL"],
    ("GH200", 96): ["NVIDIA GH200 480GB"],
    ("GH200", 144): ["NVIDIA GH200 144G HBM3e"],
    ("V100", 32): ["Tesla V100-SXM2-32GB", "v100-32"],
    ("V100S", 32): ["Tesla V100S-PCIE-32GB"],
    ("T4", 16): ["tesla_t4", "Tesla-T4", "lit-t4-1-small"],
    ("A10", 24): ["a10", "NVIDIA-NVIDIA A10"],
    ("A10G", 24): ["NVIDIA A10G"],
    ("RTX A6000", 48): ["a6000", "rtxa6000", "NVIDIA RTX A6000"],
    ("RTX 6000 Ada", 48): ["NVIDIA RTX 6000 Ada Generation", "rtx6000ada"],
    ("Quadro RTX 6000", 24): ["Quadro RTX 6000", "quadro_rtx_6000"],
    ("RTX PRO 6000", 96): ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "lit-rtx-6000-pro-1"],
    ("RTX 4000 SFF Ada", 20): ["NVIDIA RTX 4000 SFF Ada Generation"],
    ("RTX 4090", 24): ["NVIDIA GeForce RTX 4090", "NVIDIA 4090", "rtx4090"],
    ("RTX 4090", 48): ["RTX 4090 48GB"],
    ("RTX 4080 Super", 16): ["NVIDIA GeForce RTX 4080 SUPER"],
    ("RTX 2080 Ti", 11): ["GeForce RTX 2080 Ti", "2080ti"],
    ("Quadro P400", 2): ["Quadro P400"],
    ("MI300X", 192): ["AMD Instinct MI300X OAM", "AMD_Instinct_MI300X_OAM", "mi300x"],
    ("Max 1100", 48): ["Intel(R) Data Center GPU Max 1100"],
    ("Gaudi 2", 96): ["gaudi2", "HL-225", "Intel Gaudi 2"],
}


def test_spellings_of_one_card():
    found = {text: BUILT_IN.model(text)[:3] for texts in SPELLINGS.values() for text in texts}
    assert found == {text: (*model, 1) for model, texts in SPELLINGS.items() for text in texts}


def test_no_card_is_taken_for_another():
    for card in CARDS:
        assert {BUILT_IN.model(text).name for text in (card.name, *card.aliases)} == {card.name}
    alike = "a10 a10g a100 a1000 l4 l40 l40s h20 h100 h200 gh200 t4 t400 a6000 rtx6000 rtx6000ada rtxpro6000 p4 p40"
    assert [pair for pair in permutations(alike.split(), 2) if BUILT_IN.may_match(*pair)] == []


@pytest.mark.parametrize(
    "spelling",
    ["", "no GPU", "NVIDIA", "big", "rtx6000", "a10_0", "a100l", "A100+", "RTX 4090 Laptop GPU", "A100-40C", "Foo,Inc"],
)
def test_an_unknown_spelling_stays_itself(spelling):
    assert (BUILT_IN.model(spelling), BUILT_IN.label(spelling)) == (GpuModel(spelling), spelling)
    assert BUILT_IN.matches(spelling.upper(), spelling) and not BUILT_IN.matches(spelling, "a100")


@pytest.mark.parametrize(
    ("spelling", "name", "label", "memory", "share"),
    [
        ("a100_3g.40gb", "A100", "A100 3g.40gb", 40, 3 / 7),
        ("nvidia_h100_80gb_hbm3_1g.10gb+me", "H100", "H100 1g.10gb+me", 10, 1 / 7),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb-SHARED", "A100", "A100 1g.5gb", 5, 1 / 7),
        ("a30_2g_12gb", "A30", "A30 2g.12gb", 12, 1 / 2),
        ("rtx_pro_6000_1g.24gb", "RTX PRO 6000", "RTX PRO 6000 1g.24gb", 24, 1 / 4),
        ("1c.3g.20gb", "A100", "A100 1c.3g.20gb", 20, 1 / 7),
        ("1g.6gb", "A30", "A30 1g.6gb", 6, 1 / 4),
        ("1g.10gb", "1g.10gb", "1g.10gb", 10, 1 / 7),  # of an A100 or an H100
        ("1g.24gb", "1g.24gb", "1g.24gb", 24, 1 / 7),  # or a quarter, or a half
        ("new_2g.99gb", "new_2g.99gb", "new_2g.99gb", 99, 2 / 7),
        ("NVIDIA-L40S-12Q", "L40S", "L40S 12Q", 12, 1 / 4),
        ("NVIDIA-A100-SXM4-40GB MIG", "A100", "A100 MIG", None, 1),
        ("Tesla-T4-SHARED", "T4", "T4 shared", 16, 1),
    ],
)
def test_slices(spelling, name, label, memory, share):
    model = BUILT_IN.model(spelling)
    assert (model.name, model.label, model.pool, model.memory_gib, model.share) == (name, label, label, memory, share)
    assert BUILT_IN.matches(name, spelling) and BUILT_IN.satisfies(label, spelling)
    assert BUILT_IN.satisfies(name, spelling) == (name == spelling)


def test_a_job_of_several_models():
    assert BUILT_IN.model("nvidia_h100, a100").name == "A100, H100"
    assert BUILT_IN.model("a100, nvidia_a100")[:3] == ("A100", None, 1)
    assert BUILT_IN.model("a100, a100_1g.5gb")[:3] == ("A100", None, 1 / 7)
    assert BUILT_IN.label("a100_80gb, big, tesla_t4") == "A100 80 GB, big, T4"


@pytest.mark.parametrize(
    ("wanted", "spelling", "fit"),
    [
        ("nvidia_h100", "NVIDIA H100 80GB HBM3", Fit.CARD),
        ("H100", "h100", Fit.CARD),
        ("A100", "a100_1g.5gb", Fit.CARD),
        ("L4 24GB", "l4", Fit.CARD),
        ("a100_80gb", "NVIDIA-A100-SXM4-80GB", Fit.SIZE),
        ("A100 80 GB", "a100_3g.40gb", Fit.SIZE),
        ("A100 80 GB", "a100", Fit.SIZE_NOT_KNOWN),
        ("A100 80 GB", "NVIDIA-A100-SXM4-40GB", Fit.NONE),
        ("A100 80 GB", "a100_1g.5gb", Fit.NONE),
        ("nvidia_a100_1g.5gb", "1g.5gb", Fit.PART),
        ("a100_1g.5gb", "a100", Fit.NONE),
        ("NVIDIA_A100", "nvidia_a100", Fit.SPELLING),
        ("H100", "a100, h100", Fit.ONE_OF_SEVERAL),
        ("A100, H100", "nvidia_h100, a100", Fit.CARD),
        ("A100, H100", "a100", Fit.NONE),
        ("A100", "", Fit.NONE),
    ],
)
def test_what_a_wanted_model_selects(wanted, spelling, fit):
    assert BUILT_IN.fit(wanted, spelling) == fit


def test_a_price_needs_certainty_and_a_filter_does_not():
    assert BUILT_IN.matches("A100", "A100 80 GB")
    for pair in (("A100 80 GB", "A100"), ("A100", "a100, h100")):
        assert BUILT_IN.may_match(*pair) and not BUILT_IN.matches(*pair)


@pytest.mark.parametrize(
    ("mapping", "label", "memory", "share"),
    [
        (Mapping("big", "nvidia_a100", 80), "A100 80 GB", 80, 1),
        (Mapping("big", "l40s"), "L40S", 48, 1),
        (Mapping("big", "Trainium", 32), "Trainium 32 GB", 32, 1),
        (Mapping("half", "L40S", None, 0.5), "L40S 1/2", None, 0.5),
        (Mapping("small", "a100_1g.5gb"), "A100 1g.5gb", 5, 1 / 7),
        (Mapping("1g.24gb", "RTX PRO 6000"), "RTX PRO 6000 1g.24gb", 24, 1 / 4),
        (Mapping("1g.99gb", "X9", None, 1 / 8), "X9 1g.99gb", 99, 1 / 8),
        (Mapping("7g.80gb", "H100", 80, 1), "H100 80 GB", 80, 1),
    ],
)
def test_a_mapping(mapping, label, memory, share):
    known, spelling = Catalog([mapping]), mapping.spelling.upper()
    model = known.model(spelling)
    assert (model.label, model.memory_gib, model.share) == (label, memory, share)
    assert all(known.matches(wanted, spelling) and known.knows(wanted) for wanted in (label, model.name, spelling))


def test_giving_a_spelling_its_size_does_not_narrow_the_cards_name():
    known = Catalog([Mapping("a100", "A100", 80)])
    assert known.matches("a100", "NVIDIA-A100-SXM4-40GB") and not known.matches("A100 40 GB", "a100")
    assert known.fit("A100 80 GB", "a100") > known.fit("A100", "a100")

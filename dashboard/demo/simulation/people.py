"""Invented people, their projects, and what they call their jobs."""

from dataclasses import dataclass
from itertools import count, islice
from random import Random

WORK = {
    "language": "llama-sft dpo-sweep tokenizer-ablation long-context reward-model eval-harness moe-pretrain",
    "vision": "vit-pretrain sam-finetune diffusion-xl clip-distill nerf-scenes video-mae depth-eval",
    "proteins": "alphafold-batch esm-embed docking-screen md-replica cryoem-refine binder-design",
    "climate": "weather-gnn downscale-era5 ocean-emulator ensemble-forecast nowcast-unet",
    "robotics": "ppo-grasp sim2real diffusion-policy world-model legged-locomotion",
    "speech": "whisper-finetune tts-vocoder asr-conformer diarize-eval codec-train",
}
PROJECTS = tuple(WORK)
_VARIANTS = ("v2", "v3", "base", "large", "lr3e-4", "bs256", "seed1", "seed2", "bf16", "final", "resume", "fold3")
_NAMES = (
    "chen tomas yuki priya emeka freya diego maya amara lukas noor sofia kwame ines arjun hana mateo zara "
    "oskar leila jonas mei tariq elena kofi anouk ravi signe omar lucia"
)


@dataclass(frozen=True)
class Person:
    name: str
    project: str


# The two who have accounts.
ADMIN = "admin"
RESEARCHER = Person("maya", "language")


def cast(gpus: int) -> list[Person]:
    names = (f"{name}{lap if lap > 1 else ''}" for lap in count(1) for name in _NAMES.split())
    return [
        RESEARCHER if name == RESEARCHER.name else Person(name, PROJECTS[position % len(PROJECTS)])
        for position, name in enumerate(islice(names, max(8, gpus // 11)))
    ]


def someone(dice: Random, people: list[Person]) -> Person:
    """A few people submit most of the work."""
    return people[int(len(people) * dice.random() ** 1.5)]


def job_name(dice: Random, project: str) -> str:
    stem = dice.choice(WORK[project].split())
    return f"{stem}-{dice.choice(_VARIANTS)}" if dice.random() < 0.7 else stem

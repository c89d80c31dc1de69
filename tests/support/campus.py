"""A made-up, seeded cluster that looks lived in: for screenshots, and for tests that need many rows."""

import random

from tests.support.fake_slurm import NOW, boxed, job, node, partition, past_job

PEOPLE = {"alice": "vision", "bob": "nlp", "chen": "nlp", "dara": "robotics", "emeka": "bio", "freya": "climate"}
WORK = ["llama-sft", "vit-pretrain", "dpo-sweep", "alphafold", "diffusion-xl", "eval-harness", "weather-gnn", "ppo-arm"]
RACKS = [("h100", 12, 8, ["large", "preempt"]), ("a100", 16, 4, ["gpu", "preempt"]), ("l40s", 8, 4, ["interactive"])]
OUT_OF_SERVICE = {"h100-07": ("DRAIN", "XID 79 on GPU 5, ticket 4412"), "a100-11": ("DOWN", "Not responding")}


def populate(slurm):
    chance = random.Random(7)
    ids = iter(range(48_210, 99_999))
    slurm.jobs, slurm.nodes = [], []

    def someone():
        owner = chance.choice(list(PEOPLE))
        return {"name": f"{chance.choice(WORK)}-{chance.randint(1, 40)}", "account": PEOPLE[owner]}, owner

    for model, count, size, partitions in RACKS:
        for name in (f"{model}-{number:02}" for number in range(1, count + 1)):
            flag, reason = OUT_OF_SERVICE.get(name, ("", ""))
            used = 0
            while flag != "DOWN" and used < size and chance.random() < 0.84:
                gpus = chance.choice([want for want in (1, 2, 4, 4, 8) if want <= size - used])
                limit = chance.choice([240, 720, 1440, 2160])
                start = NOW - chance.randint(60, limit * 58)
                times = {"submit_time": start - chance.randint(5, 4000), "start_time": start}
                fields, owner = someone()
                fields |= {key: boxed(value) for key, value in (times | {"end_time": start + limit * 60}).items()}
                where = {"node": name, "first": used, "model": model, "partition": partitions[0]}
                slurm.jobs.append(job(next(ids), gpus=gpus, limit=limit, user_name=owner, **where, **fields))
                used += gpus
            base = "DOWN" if flag == "DOWN" else "MIXED" if used else "IDLE"
            slurm.nodes.append(
                node(
                    name,
                    base + "+DRAIN" * (flag == "DRAIN"),
                    gres=f"gpu:{model}:{size}",
                    used=f"gpu:{model}:{used}(IDX:{f'0-{used - 1}' if used else 'N/A'})",
                    partitions=partitions,
                    cpus=16 * size,
                    alloc_cpus=8 * used,
                    real_memory=131_072 * size,
                    alloc_memory=65_536 * used,
                    reason=reason,
                    reason_set_by_user="root",
                    reason_changed_at=boxed(NOW - chance.randint(3000, 90_000)),
                )
            )
    for reason in ["Resources", "Priority", "Priority", "AssocGrpGRES", "Dependency", "QOSMaxGRESPerUser"]:
        fields, owner = someone()
        fields |= {"submit_time": boxed(NOW - chance.randint(100, 9000)), "start_time": boxed(NOW + 9000)}
        slurm.jobs.append(job(next(ids), "PENDING", gpus=8, state_reason=reason, user_name=owner, **fields))
    array = next(ids)
    slurm.jobs.append(job(array, "PENDING", gpus=1, name="lr-sweep", array_job_id=array, array_task_string="0-23"))
    for number in range(60):
        fields, owner = someone()
        state = chance.choice(["COMPLETED"] * 5 + ["FAILED", "TIMEOUT", "OUT_OF_MEMORY", "CANCELLED"])
        end = NOW - chance.randint(600, 80_000)
        times = {"submitted": end - 7500, "start": end - chance.randint(300, 7200), "end": end}
        code = int(state == "FAILED")
        slurm.history.append(
            past_job(48_000 + number, state, code=code, user=owner, nodes="a100-03", **times, **fields)
        )
    slurm.partitions = [partition(name) for name in ("large", "gpu", "preempt", "interactive")]
    window = {"start_time": boxed(NOW // 3600 * 3600 + 70 * 3600), "end_time": boxed(NOW // 3600 * 3600 + 76 * 3600)}
    slurm.reservations = [{"name": "driver-upgrade", "node_list": "h100-[01-12]", "flags": ["MAINT"], **window}]

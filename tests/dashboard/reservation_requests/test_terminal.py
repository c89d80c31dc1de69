import json

from fleet.models import Reservation
from tests.dashboard.reservations.helpers import at


def test_asking_approving_declining_and_withdrawing(alice, gpudeck, api):
    ask = f"reservation ask --start {at(1).isoformat()} --end {at(5).isoformat()} --reason paper --gpus"
    assert "Ask for 1 to 8 GPUs" in gpudeck.run(f"{ask} 9")[2]
    first, second, third = (json.loads(gpudeck.run(f"{ask} {gpus} --json")[1])["id"] for gpus in (1, 2, 3))
    assert "Only operators" in gpudeck.run(f"reservation approve {first} -y")[2]
    assert gpudeck.run(f"reservation withdraw {second}")[:2] == (0, f"Request {second} is withdrawn.\n")

    gpudeck.api = api
    assert gpudeck.run(f"reservation decline {third} --note no")[0] == 0
    assert gpudeck.run("reservation requests")[1].splitlines()[1].split()[:4] == [str(first), "pending", "alice", "1"]
    status, _, said = gpudeck.run(f"reservation approve {first}", "n\n")
    assert status == 1 and "It would take gpu02" in said and not Reservation.records.exists()
    assert gpudeck.run(f"reservation approve {first}", "y\n")[:2] == (0, "Confirmed: The nodes are reserved.\n")
    assert gpudeck.run("reservation requests")[1] == "No request is waiting.\n"
    assert Reservation.objects.get().name in gpudeck.run("reservation requests --all")[1]

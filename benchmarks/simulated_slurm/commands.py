"""A command prefix that answers the commands of a job poll from the simulated slurmrestd: `URL TOKEN COMMAND...`."""

import http.client
import shutil
import sys


def main() -> None:
    url, token, *command = sys.argv[1:]
    match command:
        case ["sinfo", "--version"]:
            print("slurm 25.11.0")
        case ["scontrol", "show", "config"]:
            print("ClusterName = hpc\nSlurmctldHost[0] = ctl")
        case ["scontrol", "--all", "--json", "show", "jobs"]:
            connection = http.client.HTTPConnection(url.removeprefix("http://"))
            connection.request("GET", "/slurm/v0.0.44/jobs", headers={"X-SLURM-USER-TOKEN": token})
            shutil.copyfileobj(connection.getresponse(), sys.stdout.buffer)
        case _:
            sys.exit("Slurm accounting storage is disabled" if command[0] == "sacct" else "This is not simulated.")


if __name__ == "__main__":
    main()

import pytest


@pytest.fixture
def unpolled(slurm, add_provider):
    """The stand-in cluster, for a test that polls only the feeds that it needs."""
    return add_provider(slurm.settings(same_usernames=True))


@pytest.fixture
def at_version(slurm, add_provider, poll):
    def connect(version, jobs=None):
        slurm.version, slurm.jobs = version, jobs or slurm.jobs
        provider = add_provider(slurm.settings())
        poll("nodes", "jobs")
        provider.refresh_from_db()
        return provider

    return connect

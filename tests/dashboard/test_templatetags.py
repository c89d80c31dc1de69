from tests.support.fake_slurm import job, node


def test_rows_escape_what_a_provider_says(provider, browse, slurm, poll):
    markup = '<b x="y">'
    slurm.jobs.append(job(2, name=markup, user_name=markup, account=markup))
    slurm.nodes.append(node("gpu03", "DOWN", reason=markup, partitions=[markup]))
    poll()
    for path in ("/jobs/", "/nodes/"):
        page = browse("operator").get(path).text
        assert "&lt;b x=" in page and "<b x=" not in page

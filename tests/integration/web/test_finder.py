"""Copying the finder's line in a browser."""

from playwright.sync_api import expect

from tests.support.browser import advance


def test_the_line_follows_the_form_and_is_copied(provider, slurm, poll, page, open_as):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_as("viewer", "/find/?gpus=2")
    page.get_by_label("hours").fill("1.5")
    advance(page, 0.3)
    expect(page.locator("#best pre")).to_contain_text("--time=01:30:00")
    page.get_by_role("button", name="sbatch line", exact=True).click()
    slurm.nodes[0]["gres_used"] = "gpu:a100:3(IDX:0-2)"
    poll("nodes")
    advance(page)
    expect(page.locator("td.count")).to_have_text("5")
    button = page.locator(".asking").get_by_role("button")  # still open after the refresh
    button.click()
    expect(button).to_contain_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == "sbatch --partition=gpu --gpus=a100:2 --time=01:30:00 job.sh"

import re
from typing import Any

from django.db import migrations

CODE = re.compile(r" \(HTTP \d{3}\)")
FOR_ADMINS = r"HTTP [0-9]{3}|submit_as|command_prefix|ca_file|in_cluster|node_id"


def move_details(apps: Any, schema_editor: Any) -> None:
    """A stored outcome keeps its whole text as the detail for admins."""
    actions = apps.get_model("fleet", "Action").objects
    for pk, message in list(actions.filter(message__regex=FOR_ADMINS).values_list("pk", "message")):
        sentences = re.split(r"(?<=\.) ", CODE.sub("", message))
        kept = [sentence for sentence in sentences if not re.search(FOR_ADMINS, sentence)]
        words = " ".join(kept if len(kept) == len(sentences) else [*kept, "An admin can see more."])
        actions.filter(pk=pk).update(message=words, detail=message)


def name_drains(apps: Any, schema_editor: Any) -> None:
    """Of the nodes that still carry the reason that was given with their last confirmed action."""
    actions = apps.get_model("fleet", "Action").objects.filter(target_type="node", state="confirmed")
    nodes = apps.get_model("fleet", "Node").objects
    for pk, reason in list(nodes.exclude(reason="").values_list("pk", "reason")):
        last = actions.filter(target_id=pk).order_by("pk").last()
        if last and (last.verb, last.reason) == ("drain", reason):
            nodes.filter(pk=pk).update(drained_by=last.actor, drain_reason=reason)


class Migration(migrations.Migration):
    dependencies = [("fleet", "0011_details_and_drains")]

    operations = [
        migrations.RunPython(move_details, migrations.RunPython.noop),
        migrations.RunPython(name_drains, migrations.RunPython.noop),
    ]

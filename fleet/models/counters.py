from django.db import models


class ChangeCounter(models.Model):
    """Counts the stored changes to one topic, so that a live view can tell cheaply that it has nothing new."""

    topic = models.CharField(max_length=32, primary_key=True)
    value = models.BigIntegerField(default=0)

    @classmethod
    def bump(cls, topic: str) -> None:
        """Call it last in a transaction: the row stays locked until the commit."""
        counter = cls.objects.filter(topic=topic)
        if not counter.update(value=models.F("value") + 1):
            cls.objects.get_or_create(topic=topic)
            counter.update(value=models.F("value") + 1)

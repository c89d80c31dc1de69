import time

from django.db import connection, models
from django.db.models.functions import Greatest


class ChangeCounter(models.Model):
    """Grows with each stored change to one topic, so that a live view can tell cheaply that it has nothing new."""

    topic = models.CharField(max_length=32, primary_key=True)
    value = models.BigIntegerField(default=0)

    @classmethod
    def bump(cls, topic: str) -> None:
        """Call it last in a transaction: the row stays locked until the commit."""
        counter = cls.objects.filter(topic=topic)
        # Up to the clock, so that a value never comes twice, even in a database that was put back to an earlier state.
        grown = Greatest(models.F("value") + 1, models.Value(time.time_ns() // 1000, models.BigIntegerField()))
        if not counter.update(value=grown):
            cls.objects.get_or_create(topic=topic)
            counter.update(value=grown)

    @classmethod
    def current(cls) -> dict[str, int]:
        with connection.cursor() as cursor:  # every refresh asks, and building a queryset takes longer than the query
            cursor.execute(f"SELECT topic, value FROM {cls._meta.db_table}")
            return dict(cursor.fetchall())

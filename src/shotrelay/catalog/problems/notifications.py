"""Which messages have gone out, so that many failures of one kind make one message."""

from datetime import datetime, timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import lock
from shotrelay.catalog.models.monitoring import Notification


def claim(db: sa.Connection, topic: str, repeat_after: timedelta) -> int | None:
    """Claim the right to send a message on the topic.

    Returns how many were skipped since the last one, or None if that one is too recent.
    """
    lock(db, f"notice {topic}")
    moment, this = sa.func.clock_timestamp(), Notification.topic == topic
    recent = (Notification.sent_at > moment - repeat_after).label("recent")
    last = db.execute(sa.select(Notification.held_back, recent).where(this)).first()
    if last and last.recent:
        db.execute(sa.update(Notification).where(this).values(held_back=Notification.held_back + 1))
        return None
    sent = {"sent_at": moment, "held_back": 0}
    new = insert(Notification).values(topic=topic, **sent)
    db.execute(new.on_conflict_do_update("notice_pk", set_=sent))
    return last.held_back if last else 0


def any_since(db: sa.Connection, prefix: str, moment: datetime) -> bool:
    topics = Notification.topic.startswith(prefix, autoescape=True)
    return bool(db.scalar(sa.select(sa.exists().where(topics, Notification.sent_at >= moment))))


def give_back(db: sa.Connection, topic: str, repeat_after: timedelta, unsent: int) -> None:
    """Undo a claim whose message reached nobody, so that the next failure may send at once."""
    db.execute(
        sa.update(Notification)
        .where(Notification.topic == topic)
        .values(
            sent_at=Notification.sent_at - repeat_after, held_back=Notification.held_back + unsent
        )
    )


def held_back(db: sa.Connection, within: timedelta) -> dict[str, int]:
    """How many messages were skipped, for each topic whose last message is that recent."""
    recent = (Notification.held_back > 0, Notification.sent_at > sa.func.now() - within)
    query = (
        sa.select(Notification.topic, Notification.held_back)
        .where(*recent)
        .order_by(Notification.topic)
    )
    return dict(db.execute(query).all())

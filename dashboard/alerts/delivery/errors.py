class NotDelivered(Exception):
    """Its text is ours, and holds no part of an address."""

    def __init__(self, why: str, *, for_good: bool = False) -> None:
        super().__init__(why)
        self.for_good = for_good

"""What jobs asked for, and how long they waited for it."""

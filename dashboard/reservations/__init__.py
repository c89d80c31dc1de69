"""Planning maintenance and reservations: their pages, what they hit, notices to owners, and cordoning ahead."""

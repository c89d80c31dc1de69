"""Messages: `audience` says who hears, `outbox` stores them, and `sending` hands them to `mail` or `services`."""

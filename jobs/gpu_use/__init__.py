"""How jobs use their GPUs: `links` ties readings to jobs, `summary` adds them up, `verdict` puts it in words."""

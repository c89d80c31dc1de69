"""When waiting jobs will start. Plain NumPy, without Django; only workers import the modules of this package."""

"""One stand-in server for each provider kind, in a module of its own."""

"""How full the fleet was, from the ledger."""

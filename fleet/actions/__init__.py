"""The action engine: `request` accepts an action and `engine` carries it out, on targets that apps register."""

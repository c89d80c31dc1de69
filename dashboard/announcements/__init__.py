"""The announcement and the help links that admins post."""

"""Linking or inviting many people at once. A `Roster` names them, and its `Plan` is previewed and then applied."""

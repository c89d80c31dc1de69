"""The weekly mail about a person's work or a lead's projects."""

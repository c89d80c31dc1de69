"""The pages of projects, and what admins say about them."""

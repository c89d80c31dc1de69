"""The pages and forms of prices and budgets."""

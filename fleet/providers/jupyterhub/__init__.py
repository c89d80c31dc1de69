"""JupyterHub: people's servers, and the progress of their starts."""

"""mswarm: the job queue of one self-hosted node."""

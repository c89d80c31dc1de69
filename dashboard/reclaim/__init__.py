"""Getting idle GPUs back: a policy warns the owner of a wholly idle job twice, and then stops the job."""

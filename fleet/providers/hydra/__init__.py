"""DaoCloud Hydra: fine-tune jobs, model servings and pre-pulls, with nodes from Kpanda, its cluster manager."""

"""Getting idle GPUs back: `idleness` finds it, `policies` say what applies, and `review` takes each case a step on."""

"""From PTX text to steps that the machine can run."""

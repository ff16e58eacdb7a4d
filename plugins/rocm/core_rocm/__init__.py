"""AMD Instinct GPUs, through ROCm."""

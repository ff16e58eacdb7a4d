"""DeepSeek V2 to V4, and its kin GLM-5 and Kimi K2."""

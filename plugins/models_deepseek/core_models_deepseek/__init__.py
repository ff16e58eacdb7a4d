"""DeepSeek V2, V2-Lite, V3, R1 and V3.2."""

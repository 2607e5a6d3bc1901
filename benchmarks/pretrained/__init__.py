"""Fine-tuning all-MiniLM-L6-v2 on CLINC150."""

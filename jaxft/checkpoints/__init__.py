"""Reading and writing models: PyTorch files, the Hugging Face hub and Orbax directories."""

"""What runs in a rank's process, beside the model. vLLM imports these classes by name."""

"""The trained model: inference on new samples, export, and serialisation."""

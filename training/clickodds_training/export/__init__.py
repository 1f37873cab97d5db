"""Exporting a trained model to ONNX, as a bundle or as a standalone file."""

"""Unsupervised pre-training with RBMs and denoising autoencoders."""

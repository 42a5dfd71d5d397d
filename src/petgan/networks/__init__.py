"""The Modular GAN's blocks, modules, discriminators and weights."""

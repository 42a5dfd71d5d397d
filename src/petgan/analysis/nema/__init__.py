"""The NEMA image-quality phantom."""

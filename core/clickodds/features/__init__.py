"""Feature encoding: raw values to hashes, hashes to ids, and ids to pooled embeddings."""
